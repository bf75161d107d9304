"""A folder laid out as aiter's package is, with whatever tables a test gives it."""

from autotune.amd.aiter import HEADER


def a_row(M, libtype, solidx=1, N=8192, gpu="gfx950,256"):
    problem = f"{gpu},{M},{N},4096,False,torch.bfloat16,torch.bfloat16,False,False"
    return f"{problem},{libtype},{solidx},2,9.5,{libtype}_{M},0.0,1.5,2.5"


def a_table(*rows):
    return "".join(f"{line}\n" for line in (HEADER, *rows))


def an_aiter(parent, files=None):
    folder = parent / "site" / "aiter"
    for name, text in ({"configs/bf16_tuned_gemm.csv": a_table()} | (files or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
