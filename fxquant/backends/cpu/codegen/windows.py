"""What code for Windows needs before MCJIT can load it. LLVM ends the process on either count."""

_PROBE = "fxquant_probe_stack"
# Windows grows a stack one guard page at a time, so a function whose frame is larger than a page first calls a
# probe, with the size in %rax. That is usually the C library's `__chkstk`, but routines can link to nothing.
_PROBE_CODE = f"""
.text
{_PROBE}:
    push %rax
    push %rcx
    mov %rsp, %rcx
1:  sub $4096, %rcx
    test %al, (%rcx)
    sub $4096, %rax
    jg 1b
    pop %rcx
    pop %rax
    ret
"""


def is_windows(triple: str) -> bool:
    return "-windows-" in triple


def elf_triple(triple: str) -> str:
    """The same ABI in ELF objects, since MCJIT cannot load Windows' own COFF."""
    if not triple.startswith("x86_64-"):
        raise OSError(f"on Windows, code is generated for x86-64 only, not for {triple}")
    return f"{triple}-elf"


def stack_probe() -> tuple[str, str]:
    """The IR that defines the probe, and the attribute that has a function use it."""
    return "\n".join(f'module asm "{line}"' for line in _PROBE_CODE.splitlines()), f'"probe-stack"="{_PROBE}"'
