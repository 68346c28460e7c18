"""Synthetic datasets with the directory layout of COCO, VOC, NEU-DET and BCCD.

Each object is a rectangle filled with its class's color on noise, so all images are distinct.
`make_protocol(name, directory)` writes the files that configs/_base_/datasets/NAME.py reads.
"""

# ruff: noqa: SIM905
import json
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

VOC_CLASSES = (
    'aeroplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,diningtable,dog,horse,motorbike,'
    'person,pottedplant,sheep,sofa,train,tvmonitor'
).split(',')
SMALL_CLASSES = ['aeroplane', 'cat', 'horse', 'motorbike', 'train']
COCO_CLASSES = (
    'person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,'
    'stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,'
    'backpack,umbrella,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,'
    'baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,cup,fork,knife,spoon,'
    'bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,'
    'potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,'
    'oven,toaster,sink,refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush'
).split(',')
NEU_CLASSES = ['crazing', 'inclusion', 'patches', 'pitted_surface', 'rolled-in_scale', 'scratches']


def write_image(path, names):
    """Write an image with one object per name; return its size and the boxes as x1, y1, x2, y2."""
    rng = np.random.RandomState(zlib.crc32(f'{path.parent.name}/{path.name}'.encode()))
    width, height = (96, 64) if rng.rand() < 0.7 else (64, 96)
    pixels = rng.randint(100, 140, (height, width, 3), np.uint8)
    boxes = []
    for name in names:
        x, y = rng.randint(0, width - 36), rng.randint(0, height - 36)
        right, bottom = x + rng.randint(16, 36), y + rng.randint(16, 36)
        pixels[y:bottom, x:right] = list(zlib.crc32(name.encode()).to_bytes(4, 'big')[:3])
        boxes.append((x, y, right, bottom))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return (width, height), boxes


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding='utf-8')
    return path


def write_coco(path, directory, contents, classes):
    """Write a COCO file and its images from {image id: class names}; return the COCO dict."""
    coco = dict(
        images=[],
        annotations=[],
        categories=[dict(id=2 * index + 1, name=name) for index, name in enumerate(classes)],
    )
    for id_, names in contents.items():
        (width, height), boxes = write_image(directory / f'{id_:012}.jpg', names)
        coco['images'].append(dict(id=id_, file_name=f'{id_:012}.jpg', width=width, height=height))
        for name, (x, y, right, bottom) in zip(names, boxes):
            coco['annotations'].append(
                dict(
                    id=len(coco['annotations']) + 1,
                    image_id=id_,
                    category_id=2 * list(classes).index(name) + 1,
                    bbox=[x, y, right - x, bottom - y],
                    area=(right - x) * (bottom - y),
                    iscrowd=0,
                )
            )
    write_text(path, json.dumps(coco))
    return coco


def write_voc(annotations, directory, stem, names, difficult=()):
    (width, height), boxes = write_image(directory / f'{stem}.jpg', [*names, *difficult])
    objects = ''.join(
        f'<object><name>{name}</name><difficult>{int(index >= len(names))}</difficult><bndbox>'
        f'<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>'
        '</bndbox></object>'
        for index, (name, (x, y, right, bottom)) in enumerate(zip([*names, *difficult], boxes))
    )
    write_text(
        annotations / f'{stem}.xml',
        f'<annotation><filename>{stem}.jpg</filename><size><width>{width}</width>'
        f'<height>{height}</height><depth>3</depth></size>{objects}</annotation>',
    )


def make_coco(root):
    """Write a COCO dataset with 42 training, 8 validation and 10 unlabeled images.

    train2017 has ids 1 to 42, unsorted: 41 is empty and 42 has only a crowd region. val2014
    includes every third of them.
    """
    root = Path(root)
    annotations = root / 'annotations'

    def write_split(file, directory, contents):
        return write_coco(annotations / file, root / directory, contents, COCO_CLASSES)

    contents = {id_: [COCO_CLASSES[id_], COCO_CLASSES[id_ + 1]] for id_ in range(40, 0, -1)}
    train = write_split('instances_train2017.json', 'train2017', {41: [], **contents, 42: ['kite']})
    train['annotations'][-1]['iscrowd'] = 1
    write_text(annotations / 'instances_train2017.json', json.dumps(train))
    contents = {100 + index: COCO_CLASSES[index : index + 2] for index in range(8)}
    val = write_split('instances_val2017.json', 'val2017', contents)
    images = [image for image in train['images'] if image['id'] % 3 == 0] + val['images']
    images = [image | dict(file_name=f'COCO_val2014_{image["file_name"]}') for image in images]
    write_text(annotations / 'instances_val2014.json', json.dumps(val | dict(images=images)))
    info = write_split(
        'image_info_unlabeled2017.json', 'unlabeled2017', dict.fromkeys(range(200, 210), ())
    )
    del info['annotations']
    write_text(annotations / 'image_info_unlabeled2017.json', json.dumps(info))
    published = {'10.0': {'0': [3, 39, 0, 17], '1': [20, 5, 8, 31]}, '5.0': {'1': [7, 2]}}
    write_text(root / 'COCO_supervision.txt', json.dumps(published))
    return root


def make_voc(root):
    """Write VOC2007 (75 trainval, 20 test images) and VOC2012 (10 trainval, 2 unlisted images).

    60 of VOC2007's trainval images contain one of `SMALL_CLASSES`.
    """
    root = Path(root)
    other_classes = [name for name in VOC_CLASSES if name not in SMALL_CLASSES]
    splits = {
        ('VOC2007', 'trainval'): [[name, 'person'] for name in SMALL_CLASSES * 12]
        + [[name] for name in other_classes],
        ('VOC2007', 'test'): [[name] for name in VOC_CLASSES],
        ('VOC2012', 'trainval'): [[name] for name in VOC_CLASSES[:10]],
        ('VOC2012', 'action'): [['person']] * 2,
    }
    count = 0
    for (year, split), contents in splits.items():
        stems = []
        for names in contents:
            count += 1
            stems.append(f'{count:06}' if year == 'VOC2007' else f'2008_{count:06}')
            difficult = names[:1] if count % 7 == 0 else ()
            directory = root / year
            write_voc(
                directory / 'Annotations', directory / 'JPEGImages', stems[-1], names, difficult
            )
        if split != 'action':
            write_text(root / year / 'ImageSets' / 'Main' / f'{split}.txt', '\n'.join(stems) + '\n')
    return root


def make_neu_det(root):
    """Write ten images for each of the six classes."""
    root = Path(root)
    for name in NEU_CLASSES:
        for number in range(1, 11):
            write_voc(root / 'annotations', root / 'images', f'{name}_{number}', [name])
    return root


def make_bccd(root):
    """Write ten images for each of the three classes."""
    for name in 'Platelets', 'RBC', 'WBC':
        for number in range(10):
            write_voc(root / 'Annotations', root / 'JPEGImages', f'{name}_{number}', [name])
    return root


def make_protocol(name, directory):
    """Write the synthetic dataset for the dataset config `name`; return its `data.root`."""
    directory = Path(directory)
    if name == 'bccd':
        return make_bccd(directory / 'bccd')
    if name == 'neu-det':
        return make_neu_det(directory / 'neu-det')
    if name.startswith('coco'):
        return make_coco(directory / 'coco')
    if name.endswith('coco20'):
        make_coco(directory / 'coco')
    return make_voc(directory / 'VOCdevkit')
