# SoftTeacher's detector, method and schedule, for 8 GPUs. A config adds the data.
_base_ = [
    '../detectors/faster-rcnn_r50.py',
    '../methods/soft_teacher.py',
    '../schedules/soft_teacher.py',
]
model = _base_.pop('method')
