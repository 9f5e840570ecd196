"""The last stage, in which LLVM turns a kernel's text into a target's instructions."""

import contextlib
import weakref
from pathlib import Path

import llvmlite.binding as llvm

from gtd_jax.engine.compiler.kernel import Code

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


def loaded(code: Code, owner: object) -> int:
    """The address of the entry in this process. The code lives as long as its `owner`."""
    # The garbage collector frees things in any order, and LLVM crashes if its context goes first.
    held = contextlib.ExitStack()
    weakref.finalize(owner, held.close).atexit = False
    machine = _machine(code, codemodel="jitdefault", jit=True)
    engine = held.enter_context(llvm.create_mcjit_compiler(_module(code, machine, held), machine))
    engine.finalize_object()
    return engine.get_function_address("entry")


def assembly(code: Code, library: Path | None = None) -> str:
    """For any target, on any machine. `library` is bitcode with the functions that it calls."""
    with contextlib.ExitStack() as held:
        machine = held.enter_context(_machine(code, codemodel="default"))
        return machine.emit_assembly(_module(code, machine, held, library))


def _machine(code: Code, **options: str | bool) -> llvm.TargetMachine:
    target = code.layout.target
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=0 if code.layout.brief else 2, **options
    )


def _module(
    code: Code, machine: llvm.TargetMachine, held: contextlib.ExitStack, library: Path | None = None
) -> llvm.ModuleRef:
    target = code.layout.target
    context = held.enter_context(llvm.create_context())
    module = held.enter_context(llvm.parse_assembly(code.text + target.runtime, context))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    if library:
        _link(module, llvm.parse_bitcode(library.read_bytes(), context))
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=target.optimisation)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    if target.shared_bytes:  # on a GPU, even brief code has to keep its variables in registers
        passes = llvm.create_new_module_pass_manager()
        passes.add_global_dead_code_eliminate_pass()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, options))
    if not code.layout.brief:
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
    return module


def _link(module: llvm.ModuleRef, library: llvm.ModuleRef) -> None:
    """The library's functions become internal, so that the unused ones are dropped."""
    library.triple, library.data_layout = module.triple, module.data_layout
    module.link_in(library)
    for function in module.functions:
        if function.name != "entry" and not function.is_declaration:
            function.linkage = "internal"
