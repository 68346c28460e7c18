"""`pkgutil.find_loader` for mmengine and mmcv, which call it although Python 3.14 removed it."""

from importlib.util import find_spec
from types import SimpleNamespace

from mmcv.utils import ext_loader
from mmengine.utils.dl_utils import misc


def install() -> None:
    """Replace the `pkgutil` global of the two calling modules; the real module is not changed."""
    # Both only test the result for None.
    for module in (ext_loader, misc):
        vars(module)['pkgutil'] = SimpleNamespace(find_loader=find_spec)
