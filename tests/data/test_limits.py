import io
import os
import struct
import subprocess
import sys

from PIL import Image

from mmssod.data import files
from tests.annotation_files import VAL_TRUTH, make_coco_dict, write_file, write_voc_labels

# Runs `check` on each path in one process, capped at 1 GiB of memory and 10 s.
LIMITED_CHECK_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
from mmssod.cli import main
for path in sys.argv[1:]:
    print(f'<exit {main(["check", path])}>', flush=True)
"""


def write_sparse_file(path, start, size):
    os.truncate(write_file(path, start), size)
    return path


def test_oversized_input_is_rejected_within_resource_limits(tmp_path):
    depth = files.MAX_NESTING + 1
    entities = ''.join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
    bomb = f'<!DOCTYPE x [<!ENTITY e0 "laughs">{entities}]>'
    private_uri = write_file(tmp_path / 'private', 'contents').as_uri()
    external_entity = f'<!DOCTYPE x [<!ENTITY e SYSTEM "{private_uri}">]>'
    aliases = 'a0: &a0 [x, x]\n' + ''.join(
        f'a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n' for n in range(40)
    )
    tmp_path.joinpath('tree', *'d' * depth).mkdir(parents=True)
    Image.new('RGB', (8, 8)).save(buffer := io.BytesIO(), 'JPEG')
    oversized_jpeg = buffer.getvalue().replace(
        struct.pack('>BHH', 8, 8, 8), struct.pack('>BHH', 8, 60000, 60000)
    )
    write_file(tmp_path / 'giant/a.jpg', oversized_jpeg)

    inputs = {
        'deep.json': ('{"images": ' + '[' * 10**6, 'levels deep'),
        'long.json': (make_coco_dict(name='d/' * 10**5 + '{}.jpg'), 'directories deep'),
        'deep.xml': ('<annotation>' + '<a>' * depth + '</a>' * depth + '</annotation>', 'depth'),
        'deep-cvat.xml': ('<annotations>' + '<a>' * 10**6, 'depth'),
        'bomb.xml': (f'{bomb}<annotation><filename>&e10;</filename></annotation>', 'entity'),
        'bomb-cvat.xml': (f'{bomb}<annotations><image name="&e10;"/></annotations>', 'entity'),
        'outside.xml': (
            f'{external_entity}<annotation><object><name>&e;</name></object></annotation>',
            'no <name>',
        ),
        'bomb.yaml': (f'{aliases}names: *a40\ntrain: *a40', 'plain list'),
        'deep.yaml': ('names: ' + '[' * 10**5, 'not valid YAML'),
    }
    cases = {
        write_file(tmp_path / name / name, text): message
        for name, (text, message) in inputs.items()
    }
    cases[write_sparse_file(tmp_path / 'big.json', '{', files.MAX_DATASET_FILE_BYTES + 1)] = (
        '8,192 MiB'
    )
    cases[
        write_sparse_file(tmp_path / 'big.xml', '<annotation>', files.MAX_SMALL_FILE_BYTES + 1)
    ] = '16 MiB'
    cases[write_sparse_file(tmp_path / 'zeros.txt', 'a.jpg', 2**32)] = 'not UTF-8'
    cases[tmp_path / 'tree'] = 'more than 256 deep'
    cases[write_voc_labels(tmp_path / 'giant', VAL_TRUTH)] = '250,000,000 pixels'

    result = subprocess.run(
        [sys.executable, '-c', LIMITED_CHECK_SCRIPT, *cases],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=60,
        env=dict(os.environ, OMP_NUM_THREADS='1', OPENBLAS_NUM_THREADS='1'),
    )
    assert result.returncode == 0, result.stdout
    for message, output in zip(cases.values(), result.stdout.split('<exit 1>')[:-1], strict=True):
        assert message in output
