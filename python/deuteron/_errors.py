"""The errors and warnings that Deuteron raises. `deuteron.exc` has their subclasses."""


class Error(RuntimeError):
    """The base of every error that Deuteron raises.

    `code` is its kind, such as "dot-shape". Where it concerns a kernel, `file` and `line` give the
    place and `source` the text of that line; elsewhere they are None.
    """

    def __init__(self, message: str = "", code: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.file: str | None = None
        self.line: int | None = None
        self.source: str | None = None


class AssertionFailed(Error, AssertionError):
    """An `assert` in a kernel's host code failed."""


class KernelWarning(UserWarning):
    """A kernel is legal, but probably slower or less exact than its author meant."""


Error.__module__ = KernelWarning.__module__ = "deuteron"


def classified(text: str, code: str) -> Error:
    """An error of the class that suits its code and text."""
    from .exc import _class_of

    return _class_of(code, text)(text, code)


def make_error(code: str, problem: str, advice: str) -> Error:
    """An error in the form of the compiler's own."""
    return classified(f"error[{code}]: {problem}\nhelp: {advice}", code)
