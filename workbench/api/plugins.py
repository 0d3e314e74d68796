"""Give a format, a method or a target of your own a name that recipes, files and exports can use."""

from typing import Any

from workbench.base.arguments import checked
from workbench.base.errors import UserError
from workbench.base.plugins import REGISTERED
from workbench.formats import Codebook
from workbench.methods import METHODS
from workbench.targets import TARGETS
from workbench.targets.custom import Target


@checked
def register(thing: Any) -> Any:
    """Takes a `Codebook`, a subclass of `Target`, or a function or class that rounds or transforms weights.

    It goes by its `name`, or else by its `__name__` in lower case. Registering a name again replaces it.
    """
    name = str(getattr(thing, "name", None) or getattr(thing, "__name__", "")).lower()
    is_target = isinstance(thing, type) and issubclass(thing, Target)
    if type(thing) is Codebook:
        REGISTERED["formats"][name] = thing
    elif not (callable(thing) and name.replace("-", "_").isidentifier()):
        raise UserError(
            f"Cannot register {thing!r}. The `thing` must be a wb.Codebook, a subclass of wb.Target, "
            "or a named function or class."
        )
    elif name in (TARGETS if is_target else ["none", *METHODS]):
        raise UserError(f"{name!r} is built in. Choose another name.")
    else:
        REGISTERED["targets" if is_target else "methods"][name] = thing
    return thing
