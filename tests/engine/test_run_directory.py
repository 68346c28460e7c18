import errno
import fcntl

from mmssod.engine.run_directory import RunDirectory


def test_unsupported_lock_warns_and_continues(tmp_path, monkeypatch, capsys):
    def raise_no_locks(*args):
        raise OSError(errno.ENOLCK, 'No locks available')

    monkeypatch.setattr(fcntl, 'lockf', raise_no_locks)
    (tmp_path / 'iter_2.pth.partial').touch()
    with RunDirectory(tmp_path).lock():
        assert not list(tmp_path.glob('iter_*'))
    assert 'cannot be locked (No locks available)' in capsys.readouterr().err


def test_truncate_history_drops_later_records_and_partial_line(tmp_path):
    run_directory = RunDirectory(tmp_path)
    for step in (1, 2, 3):
        run_directory.append_record('train', step)
    run_directory.history_file.write_text(run_directory.history_file.read_text() + '{"kind": "tr')
    run_directory.truncate_history(2)
    run_directory.append_record('val', 2)
    assert [tuple(record.values()) for record in run_directory.read_history()] == [
        ('train', 1),
        ('train', 2),
        ('val', 2),
    ]
