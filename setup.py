"""Package discovery. The metadata is in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

# configs/ is installed as mmssod/configs/, where the `mmssod::` prefix resolves.
CONFIG_PACKAGES = ['mmssod.configs'] + [
    f'mmssod.configs.{name}'
    for name in find_namespace_packages('configs', exclude=['*__pycache__'])
]

setup(
    packages=find_packages(include=['mmssod*']) + CONFIG_PACKAGES,
    package_dir={'mmssod.configs': 'configs'},
    package_data={'': ['*.html', '*.css', '*.js']},
)
