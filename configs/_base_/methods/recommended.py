# Self-training whose thresholds come from the labeled images' own statistics.
# A config takes it with `model = _base_.pop('method')`.
method = dict(
    filters=dict(cls=dict(
        nesting=dict(type='NestingFilter'), presence=dict(type='PresenceFilter'))),
    terms=dict(pseudo=dict(type='PseudoDetection', weight=1.0)))

# If under half the expected fraction of unlabeled images contain an object, use only those.
screening = dict(below=0.5)

views = dict(
    weak=dict(pipeline=[
        dict(type='Rescale', short_side=(0.6, 1.1), long_side=(0.6, 1.1)),
        dict(type='RandomMirror')]),
    **{
        name: dict(min_visible=0.25, pipeline=[
            dict(type='Rescale', short_side=(0.8, 1.0), long_side=(0.8, 1.0)),
            dict(type='RandomMirror'),
            dict(type='ColourJitter', max_hue=0.03),  # Classes may differ by color.
            dict(type='RandomZoom', factor=(0.5, 1.6))])
        for name in ('labeled', 'strong')})
