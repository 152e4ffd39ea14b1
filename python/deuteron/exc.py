"""Helion's names for errors and warnings. Every error is a `deuteron.Error`.

An error takes the first class here whose codes and phrases it fits. Many fit none, and Deuteron
allows much that Helion refuses, so some classes exist only to be named.
"""

from __future__ import annotations

from ._errors import AssertionFailed, Error, KernelWarning

Base = BaseError = Error
BaseWarning = KernelWarning


class TensorOperationInWrapper(KernelWarning):
    """Host code computes with tensors, outside the kernel's loops."""


class TiledKMatmulAccumulationWarning(KernelWarning):
    """``acc += a @ b`` rounds each product to the dtype of its operands."""


class MeanOverPartialTile(KernelWarning):
    """A mean over a tile divides by the block size, even where lanes are masked."""


class LostUpdate(KernelWarning):
    """An in-place operator rebinds a parameter or a loop's variable that is not read again."""


class CollidingStores(KernelWarning):
    """Two parallel iterations store the same value to one element."""


_CLASSES: list[tuple[type[Error], str, tuple[str, ...]]] = [(AssertionFailed, "assertion", ())]


def _error(name: str, codes: str, *phrases: str) -> type[Error]:
    """Without phrases, the class takes all errors of `codes` that no earlier one takes."""
    made = type(name, (Error,), {"__module__": __name__})
    _CLASSES.append((made, codes, phrases))
    return made


def _class_of(code: str, text: str) -> type[Error]:
    message = text.partition(f"error[{code}]: ")[2].partition("\n")[0]
    for made, codes, phrases in _CLASSES:
        if code in codes.split() and (not phrases or any(phrase in message for phrase in phrases)):
            return made
    return Error


def _warning_class(name: str) -> type[KernelWarning]:
    found = globals().get(name)
    return found if isinstance(found, type) and issubclass(found, KernelWarning) else KernelWarning


AutotuningDisallowedInEnvironment = _error(
    "AutotuningDisallowedInEnvironment", "config", "autotuning is disallowed"
)
InvalidConfig = _error("InvalidConfig", "config")
InternalError = _error("InternalError", "internal")
DuplicateStoreIndicesError = _error("DuplicateStoreIndicesError", "race")
NotInsideKernel = _error("NotInsideKernel", "unsupported", "was called outside a kernel")
NestedKernelCallsNotSupported = _error(
    "NestedKernelCallsNotSupported", "unsupported", "one kernel cannot call another"
)
DataDependentOutputShapeNotSupported = _error(
    "DataDependentOutputShapeNotSupported", "unsupported", "depends on data"
)
GlobalMutation = _error("GlobalMutation", "unsupported", "cannot assign to the global")
ClosureMutation = _error("ClosureMutation", "unsupported", "cannot assign to the nonlocal")
StatementNotSupported = _error(
    "StatementNotSupported", "unsupported", "'try' is not", "'with' is not", "'class' is not"
)
InvalidAPIUsage = _error("InvalidAPIUsage", "argument", "dl.inline_triton ", "dl.triton_kernel ")
NoTensorArgs = _error("NoTensorArgs", "argument", "no argument says which device")
CannotModifyHostVariableOnDevice = _error(
    "CannotModifyHostVariableOnDevice", "host-code", "cannot rebind the host variable"
)
CannotReadDeviceVariableOnHost = _error(
    "CannotReadDeviceVariableOnHost", "host-code", "was bound in the device code"
)
BarrierOnlyAllowedAtTopLevel = _error(
    "BarrierOnlyAllowedAtTopLevel", "host-code", "dl.barrier belongs in host code"
)
NotAllowedOnDevice = _error("NotAllowedOnDevice", "host-code", "belongs in host code")
DeviceAPIOnHost = _error("DeviceAPIOnHost", "host-code", "is not supported in host code")
UndefinedVariable = _error("UndefinedVariable", "name", "is not defined")
NoDeviceLoopsInKernel = _error("NoDeviceLoopsInKernel", "loop", "has no device code")
TileOfTile = _error("TileOfTile", "loop", "a tile cannot be the bound")
InvalidTileRange = _error("InvalidTileRange", "loop", "before its start")
NestedDeviceLoopsConflict = _error("NestedDeviceLoopsConflict", "loop", "cannot be nested")
InvalidJaggedTileUsage = _error(
    "InvalidJaggedTileUsage", "loop shape", "jagged", "each dimension of the lengths"
)
DotBatchDimensionMismatch = _error(
    "DotBatchDimensionMismatch", "dot-shape", "batch dimensions differ"
)
RankMismatch = _error("RankMismatch", "index", "are too many for a tensor of rank")
IndexOffsetOutOfRangeForInt32 = _error(
    "IndexOffsetOutOfRangeForInt32", "index", "32-bit", "too large for int32"
)
InvalidIndexingType = _error(
    "InvalidIndexingType",
    "index",
    "cannot be indexed by",
    "an index tensor holds integers",
    "takes one index tensor",
)
ShapeSpecializingAllocation = _error(
    "ShapeSpecializingAllocation", "shape", "the size of a device tensor must be"
)
ShapeMismatch = _error("ShapeMismatch", "shape", "do not broadcast", "does not fit the shape")
HostTensorDirectUsage = _error(
    "HostTensorDirectUsage", "type", "cannot compute with the host tensor"
)
AtomicOnDeviceTensor = _error(
    "AtomicOnDeviceTensor", "type", "what is accessed must be a host tensor"
)
DeviceTensorSubscriptAssignmentNotAllowed = _error(
    "DeviceTensorSubscriptAssignmentNotAllowed",
    "type",
    "a device tensor cannot be changed in place",
)
IncorrectTileUsage = _error("IncorrectTileUsage", "type", "a tile is not a number")
FailedToUnpackTupleAssign = _error("FailedToUnpackTupleAssign", "type", "values cannot be unpacked")
RegisterTunableArgTypes = _error("RegisterTunableArgTypes", "type", "a tunable needs a fragment")
StackTensorDevPtrDtype = _error("StackTensorDevPtrDtype", "type", "dev_ptrs must hold")
StackTensorExampleOnDevice = _error(
    "StackTensorExampleOnDevice", "type", "tensor_like must be a host tensor"
)

_NEVER_RAISED = {
    Error: """
    AssignmentMultipleTargets AutodiffKernelNotCalled AutodiffNotSupported AutotuneError
    BackendImplementationMissing BackendUnsupported BarrierRequiresPersistent
    BreakpointInDeviceLoopRequiresInterpret CacheAssertionError CantCombineTypesInControlFlow
    CantReadOnDevice ClosuresNotSupported ConfigSpecFragmentWithSymInt ControlFlowTensorMismatch
    CuteBackendUnavailable DecoratorAfterHelionKernelDecorator DeviceLoopElseBlock
    EmptyDeviceLoopAfterDCE ErrorCompilingKernel FailedToUnpackTile GraphModuleUnsupportedOps
    IncompatibleInterpretModes InconsistantConfigsAcrossRanks InductorLoweringError
    InputTensorNumelExceedsIndexType InvalidAssignment InvalidDeviceForLoop
    InvalidReductionDim InvalidSequenceSubscription LoopDependencyError LoopFunctionNotInFor
    MissingEnableTile MultipleReductionDims NamingConflict NestedGridLoop NoConfigFound
    NonTensorSubscriptAssign NotAllowedInHelperFunction NotEnoughConfigs OverpackedTile
    ReductionDimInvalidForShape ReductionOnNonTile RefEagerModeCodePrintError
    RequiresTensorInAssignment ShapeSpecializingCall SpecializeArgType SpecializeOnDevice
    StackTensorDevPtrOnHost StackTensorcOnHost StarredArgsNotSupportedOnDevice
    TopLevelStatementBetweenLoops TorchOpTracingError TracedArgNotSupported TritonError
    TritonUnrecoverableRuntimeError TunableNameConflict TunableTypeNotSupported
    TypeInferenceError UnsupportedPythonType UnsupportedSplitOperation
    """,
    KernelWarning: """
    BlockSizeIgnoredInInterpretMode NoAOTHeuristicWarning ProcessGroupNameNotFound
    TensorOperationsInHostCall WrongDevice
    """,
}


def __getattr__(name: str) -> type[Exception]:
    for base, names in _NEVER_RAISED.items():
        if name in names.split():
            made: type[Exception] = globals().setdefault(
                name, type(name, (base,), {"__module__": __name__})
            )
            return made
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
