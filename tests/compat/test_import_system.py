import pkgutil
import sys
from importlib.util import find_spec

from mmcv.utils.ext_loader import check_ops_exist
from mmengine.utils.dl_utils import mmcv_full_available


def test_extension_checks_work_without_find_loader(monkeypatch):
    monkeypatch.delattr(pkgutil, 'find_loader', raising=False)
    assert mmcv_full_available() and check_ops_exist()
    monkeypatch.setitem(sys.modules, 'mmcv._ext', None)  # Makes the module unimportable.
    assert find_spec('mmcv._ext') is None
    assert not mmcv_full_available() and not check_ops_exist()


def test_standard_library_is_not_patched():
    assert hasattr(pkgutil, 'find_loader') == (sys.version_info < (3, 14))
