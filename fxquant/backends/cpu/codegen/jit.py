"""From a generator to machine code, which lives as long as something refers to it."""

import functools
import struct
import threading
import weakref
from array import array
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

from fxquant.backends.cpu.codegen import windows
from fxquant.backends.cpu.codegen.builder import ArgumentKind, Builder
from fxquant.backends.cpu.codegen.residency import release_compiler
from fxquant.backends.cpu.codegen.target import Target
from fxquant.core.forks import hold_during_forks, no_forks

Generator = Callable[..., None]
"""Called with a `Builder` and a variant's hashable options, which never hold a size of the input."""

Words: TypeAlias = "array[int]"
"""A routine bound to arguments: its address, then the 64-bit words that it reads."""

_lock = threading.RLock()
_loaded: "weakref.WeakValueDictionary[Hashable, Routine]" = weakref.WeakValueDictionary()


@functools.cache
def llvm() -> Any:
    """`llvmlite.binding`, which is slow to import."""
    with no_forks():
        from llvmlite import binding

        # Every call into LLVM takes this lock, also when a dropped model's code is unloaded.
        hold_during_forks(binding.ffi.lib._lock)
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        binding.initialize_native_asmparser()
        release_compiler()
    return binding


def target_machine(target: Target) -> Any:
    triple = target.triple or llvm().get_process_triple()
    machine = llvm().Target.from_triple(windows.elf_triple(triple) if windows.is_windows(triple) else triple)
    features = ",".join(f"+{feature}" for feature in target.features + target.tuning)
    return machine.create_target_machine(
        cpu=target.cpu, features=features, opt=2, reloc="pic", codemodel="small", jit=True
    )


_shared_machine = functools.cache(target_machine)


def symbol(generator: Generator) -> str:
    return f"fxquant_{generator.__name__}"


def optimized(target: Target, generator: Generator, options: tuple[Hashable, ...]) -> tuple[Any, Builder]:
    """The LLVM module. Generators unroll and vectorize for themselves, so a few passes are enough."""
    builder = Builder(target)
    generator(builder, *options)
    machine = _shared_machine(target)
    additions = windows.stack_probe() if windows.is_windows(machine.triple) else ()
    module = llvm().parse_assembly(builder.module(symbol(generator), *additions))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm().create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm().create_pass_builder(machine, llvm().create_pipeline_tuning_options()))
    return module, builder


def assembly(target: Target, generator: Generator, *options: Hashable) -> str:
    """For reading, and for checking targets that this CPU cannot run."""
    with no_forks(), _lock:
        return _shared_machine(target).emit_assembly(optimized(target, generator, options)[0])


@functools.lru_cache(maxsize=1024)
def object_code(
    target: Target, generator: Generator, options: tuple[Hashable, ...]
) -> tuple[bytes, dict[ArgumentKind, list[tuple[str, int]]], int]:
    """A few kilobytes each and not executable, so they are kept for the next model."""
    module, builder = optimized(target, generator, options)
    return _shared_machine(target).emit_object(module), builder.arguments, builder.word_count


class Binding:
    """A routine with some of its arguments. What is the same at every input size is bound only once."""

    def __init__(self, words: Words, unbound: dict[ArgumentKind, list[tuple[str, int]]]) -> None:
        self._words, self._unbound = words, unbound
        self._slots = unbound["integer"], unbound["pointer"], unbound["real"], unbound["list"]

    def bind(self, arguments: Mapping[str, Any]) -> Words:
        """With the remaining arguments. Those that the generator never asked for are ignored."""
        words, (integers, pointers, reals, lists) = self._words[:], self._slots
        for name, position in integers:
            words[position] = arguments[name]
        for name, position in pointers:
            words[position], words[position + 1] = arguments[name]
        for name, position in reals:
            (words[position],) = struct.unpack("i", struct.pack("f", arguments[name]))
        for name, position in lists:
            words[position] = 8 * (len(words) - 1)
            words.extend(arguments[name])
        return words

    def partial(self, arguments: Mapping[str, Any]) -> "Binding":
        given, rest = (
            {
                kind: [slot for slot in slots if (slot[0] in arguments) == wanted]
                for kind, slots in self._unbound.items()
            }
            for wanted in (True, False)
        )
        return Binding(Binding(self._words, given).bind(arguments), rest)


class Routine(Binding):
    """One function in executable memory."""

    def __init__(self, target: Target, generator: Generator, options: tuple[Hashable, ...]) -> None:
        code, arguments, word_count = object_code(target, generator, options)
        # A process may lose this right at any time, and LLVM would then load code that faults.
        llvm().check_jit_execution()
        # llvmlite's memory manager keeps code and constants together, within reach of short offsets.
        empty, machine = llvm().parse_assembly(""), target_machine(target)
        self._engine = llvm().create_mcjit_compiler(empty, machine, use_lmm=True)
        self._engine.add_object_file(llvm().ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        address = self._engine.get_function_address(symbol(generator))
        super().__init__(array("q", [address] + [0] * word_count), arguments)

    @property
    def address(self) -> int:
        return self._words[0]


def compile_routine(target: Target, generator: Generator, options: tuple[Hashable, ...]) -> Routine:
    with no_forks(), _lock:
        routine = _loaded.get((target, generator, options))
        if routine is None:
            routine = _loaded[target, generator, options] = Routine(target, generator, options)
        return routine
