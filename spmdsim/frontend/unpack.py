"""A script that turns what is on its standard input into MLIR text, and may die trying.

Its arguments are the form of that (`bytecode`, `hlo-text` or `hlo-proto`), then the parent's import path. It loads only
jaxlib, which starts much sooner than jax. The form `compiled` is a proto too, but is printed as HLO.
"""

import contextlib
import sys

LACKS_A_NAME = 3
"""The exit status when it is jaxlib that is at fault, not the input."""


def main(form: str) -> None:
    from jaxlib import _jax
    from jaxlib.mlir import ir
    from jaxlib.mlir._mlir_libs import _chlo, _jax_mlir_ext, _mlirHlo, _sdy, _stablehlo

    data = sys.stdin.buffer.read()
    _cap_memory((8 << 30) + 16 * len(data))
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    for register in (_sdy.register_dialect, _chlo.register_dialect, _stablehlo.register_dialect):
        register(context)
    _mlirHlo.register_mhlo_dialect(context)
    deserialize = _jax.mlir.deserialize_portable_artifact
    if form != "bytecode":
        from jaxlib import _hlo

        parse, convert = _hlo.hlo_module_from_text, _jax.mlir.hlo_to_stablehlo
    try:
        if form == "compiled":
            sys.stdout.buffer.write(_hlo.HloModule.from_serialized_hlo_module_proto(data).to_string().encode())
            return
        if form == "hlo-text":
            data = parse(data.decode()).as_serialized_hlo_module_proto()
        if form == "hlo-proto":  # Its settings do not all survive, so they go first, as a comment.
            print(
                "//", _hlo.HloModule.from_serialized_hlo_module_proto(data).to_string().partition("\n")[0], flush=True
            )
        if form != "bytecode":
            data = convert(data)
        module = deserialize(data, context)
    except Exception as error:
        sys.exit(f"error: {error}")
    sys.stdout.buffer.write(module.operation.get_asm(binary=True, enable_debug_info=True))


def _cap_memory(size: int) -> None:
    """A damaged length can ask for any amount."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (size, size))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    try:
        main(sys.argv[1])
    except (ImportError, AttributeError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(LACKS_A_NAME)
