"""A job for the scheduler's tests. It has a file of its own so that its workers load no torch."""

import os
import signal

from autotune.errors import InputError, warn
from autotune.jobs.job import Gpus, Job

UNLUCKY, KILLS, HANGS = 13, 7, 8


class Squares(Job):
    def gpus(self):
        return Gpus(2, is_amd=False)

    def prepare(self):
        pass

    def run(self, item):
        if item == UNLUCKY:
            raise InputError("that is unlucky")
        if item in (KILLS, HANGS) and not (tried := self.folder / str(item)).exists():
            tried.touch()
            os.kill(os.getpid(), signal.SIGKILL if item == KILLS else signal.SIGSTOP)
        warn("every item says this")
        return item**2, os.environ["CUDA_VISIBLE_DEVICES"], os.environ["LOCAL_WORLD_SIZE"]

    def cost(self, item):
        return item
