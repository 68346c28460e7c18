"""Directory listings, with lookup that tolerates case, Unicode form and percent-encoding."""

import os
import unicodedata
from collections.abc import Iterator
from functools import cache, cached_property
from urllib.parse import unquote

from mmssod.data.files import MAX_NESTING, walk_directory
from mmssod.data.images import is_image_name
from mmssod.errors import UserError
from mmssod.utils.containers import group_by_key

_SAMPLE_SIZE = 20


def normalize_name(name: str) -> str:
    """Return the lookup key of a file name or path: percent-decoded, NFC and lowercase."""
    return unicodedata.normalize('NFC', unquote(name, errors='surrogateescape')).lower()


def get_image_stem(name: str) -> str:
    """Remove an image suffix from `name`. Any other suffix is part of the stem."""
    return name.rpartition('.')[0] if is_image_name(name) else name


def resolve_child(directory: str, relative_path: str) -> str | None:
    """Return the existing path `directory/relative_path`, trying common spellings of each part."""
    path = os.path.join(directory, relative_path)
    if os.path.exists(path):
        return os.path.normpath(path)
    for component in _split_path(relative_path):
        name_variants = [component, component.lower(), component.capitalize(), component.upper()]
        name_variants += [
            unicodedata.normalize(form, unquote(component, errors='surrogateescape'))
            for form in ('NFC', 'NFD')
        ]
        candidates = [os.path.join(directory, item) for item in dict.fromkeys(name_variants)]
        directory = next(filter(os.path.exists, candidates), '')
        if not directory:
            return None
    return os.path.normpath(directory) if not os.path.isabs(relative_path) else None


def iter_path_suffixes(path: str) -> Iterator[str]:
    """Yield 'a/b/c', 'b/c' and 'c' for the path 'a/b/c'."""
    components = _split_path(path)
    return ('/'.join(components[start:]) for start in range(len(components)))


def _split_path(path: str) -> list[str]:
    components = path.replace('\\', '/').split('/')
    if len(components) > MAX_NESTING:
        raise UserError(
            f"The path '{path[:60]}...' is over {MAX_NESTING} directories deep; fix it."
        )
    return components


class DirectoryListing:
    """The entries of one directory, indexed by normalized name and by image stem."""

    def __init__(self, directory: str) -> None:
        self.exists = os.path.isdir(directory) and os.access(directory, os.R_OK)
        self.prefix = os.path.join(directory, '')
        self.names = set(os.listdir(directory)) if self.exists else set()

    @cached_property
    def image_names(self) -> list[str]:
        return sorted(name for name in self.names if is_image_name(name) and name[0] != '.')

    @cached_property
    def by_normalized_name(self) -> dict[str, str]:
        return {normalize_name(name): name for name in sorted(self.names)}

    @cached_property
    def _by_stem(self) -> dict[str, str]:
        names = sorted(filter(is_image_name, self.names), reverse=True)
        stems = {get_image_stem(name): name for name in names}
        return {normalize_name(stem): name for stem, name in stems.items()} | stems

    def find_image(self, name: str) -> str | None:
        """Return the path of the image with this name or, failing that, with its stem."""
        if is_image_name(name):
            if name in self.names:
                return self.prefix + name
            if match := self.by_normalized_name.get(normalize_name(name)):
                return self.prefix + match
        stem = get_image_stem(name)
        match = self._by_stem.get(stem) or self._by_stem.get(normalize_name(stem))
        return self.prefix + match if match else None


class DirectoryCache:
    """Caches directory listings and recursive image indexes."""

    def __init__(self) -> None:
        self._get_listing = cache(self._read_listing)
        self._get_stem_index = cache(_build_stem_index)

    def get_listing(self, directory: str) -> DirectoryListing:
        """Return the listing of `directory`, whose components are matched by normalized name."""
        return self._get_listing(os.path.normpath(directory))

    def _read_listing(self, directory: str) -> DirectoryListing:
        parent, name = os.path.split(directory)
        if name and _split_path(directory) and not os.path.isdir(directory):
            listing = self.get_listing(parent)
            directory = listing.prefix + listing.by_normalized_name.get(normalize_name(name), name)
        return DirectoryListing(directory)

    def find_by_stem(self, name: str, scope: str) -> list[str]:
        """Return the images under the directory `scope` that have the stem of `name`."""
        return self._get_stem_index(scope).get(
            normalize_name(get_image_stem(name.rpartition('/')[2])), []
        )


def _build_stem_index(root: str) -> dict[str, list[str]]:
    return group_by_key(
        (normalize_name(get_image_stem(name)), os.path.join(directory, name))
        for directory, names in walk_directory(root)
        for name in filter(is_image_name, names)
    )


class SourceTree:
    """A recursive listing of `root`. `directories` maps each directory to its sorted file names."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.directories = dict(walk_directory(root, skip_predictions=False))

    @cached_property
    def _image_stems(self) -> set[str]:
        return {
            normalize_name(get_image_stem(name))
            for names in self.directories.values()
            for name in filter(is_image_name, names)
        }

    def has_image_for(self, path: str) -> bool:
        """Return whether an image in the tree has the stem of the file `path`."""
        stem = path.rpartition(os.sep)[2].rpartition('.')[0]
        return normalize_name(get_image_stem(stem)) in self._image_stems

    def get_relative_path(self, path: str) -> str:
        return os.path.relpath(path, self.root)

    def iter_files(self, suffix: str) -> Iterator[tuple[str, list[str]]]:
        """Yield each directory that has files ending in `suffix`, with their paths."""
        for directory, names in self.directories.items():
            prefix = os.path.join(directory, '')
            if paths := [prefix + name for name in names if name.lower().endswith(suffix)]:
                yield directory, paths

    def select_dataset_files(self, paths: list[str]) -> list[str]:
        """Return the files of one directory that can annotate more than one image.

        Beyond the first few, a file with an image's stem is assumed to be that image's label file.
        """
        remaining_paths = [path for path in paths[_SAMPLE_SIZE:] if not self.has_image_for(path)]
        return paths[:_SAMPLE_SIZE] + remaining_paths
