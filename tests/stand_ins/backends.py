"""Backends that need no GPU, for what otherwise only a GPU would run."""

import random
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace

from autotune.device.backend import CompileOnly, Interpreter
from autotune.device.timing import Timer
from autotune.device.triton_api import LAUNCH_RECEIVER, OfflineDriver, gpu_target
from autotune.targets import target_named


class _Driver(OfflineDriver):
    def __init__(self, target, launched):
        super().__init__(gpu_target(target))
        self.launcher_cls = lambda source, metadata: lambda *_: launched.append(metadata)
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": target.lds_bytes},
            load_binary=lambda *binary: (None, 0, 0, 0, 1024),
        )


@dataclass(frozen=True)
class StandInGpu(CompileOnly):
    """Kernels really compile and load on it, and their launches compute nothing."""

    launched: list = field(default_factory=list)

    def driver(self):
        return _Driver(self.target, self.launched)


class IsolatedInterpreter(Interpreter):
    """Its kernels use the host's memory, so an illegal access ends the process."""

    can_isolate = True


class PriceList(Timer):
    name, sweep_samples, confirm_samples = "price list", 3, 11

    def __init__(self, price):
        self._price, self._noise = price, random.Random(0)

    def _sample(self, arm):
        launches = []
        arm.prepare()
        with LAUNCH_RECEIVER.set(launches.append):
            arm.run()
        us = self._price(ChainMap(*(launch.kwargs | launch.arguments for launch in launches)))
        return partial(float, us * self._noise.uniform(1, 1.002))


@dataclass(frozen=True)
class PricedInterpreter(Interpreter):
    """Passes for a GPU. Kernels compute, and take the time that `price` gives their arguments."""

    price: Callable = lambda arguments, is_warm: 10.0

    def new_graph_timer(self, calls, is_warm=False):
        return PriceList(partial(self.price, is_warm=is_warm))


class PricedSingly(PricedInterpreter):
    """Single launches are priced too, as `price(arguments)`."""

    def new_timer(self):
        return PriceList(self.price)


def priced_mi355(price, kind=PricedInterpreter):
    target = replace(target_named("gfx950"), name="AMD Instinct MI355X")
    (backend := kind(target, price)).attach()
    return backend
