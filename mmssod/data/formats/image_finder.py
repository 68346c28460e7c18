"""Resolving the image names in an annotation file, which may be from another machine."""

import os
from collections.abc import Sequence
from functools import partial
from urllib.parse import unquote

from mmssod.data.files import PathLike
from mmssod.data.formats.annotations import ReaderOptions
from mmssod.data.formats.directory_cache import iter_path_suffixes, normalize_name, resolve_child
from mmssod.data.formats.subsets import (
    ANNOTATION_DIRECTORY_PATTERN,
    get_image_directory_names,
    infer_split,
)
from mmssod.data.problems import format_truncated_list
from mmssod.errors import UserError

IMAGE_DIRECTORY_NAMES = ('images', 'JPEGImages', 'imgs', 'img', 'image', 'data')
_ARCHIVE_SUFFIXES = ('.zip', '.tar', '.gz', '.tgz', '.7z', '.rar')
_SAMPLE_SIZE = 12


def resolve_existing_path(path: PathLike) -> str:
    """Return the absolute path of a file or directory that the user named."""
    absolute_path = os.path.abspath(os.path.expanduser(path))
    if not os.path.isfile(absolute_path) and not os.path.isdir(absolute_path):
        raise UserError(f'There is no file or directory {absolute_path}; check the path.')
    if absolute_path.lower().endswith(_ARCHIVE_SUFFIXES) and os.path.isfile(absolute_path):
        raise UserError(f'{absolute_path} is an archive; unpack it and give the directory.')
    return absolute_path


def resolve_image_directory(images: PathLike | None) -> str | None:
    directory = None if images is None else resolve_existing_path(images)
    if directory and not os.path.isdir(directory):
        raise UserError(
            f'{directory} is a file; images (--images) takes the directory of the images.'
        )
    return directory


class ImageFinder:
    """Resolves the image names of one annotation file or directory to paths.

    One rule (a root directory and a prefix to strip) is inferred from a sample and applied to all
    names, so that a missing `train/1.jpg` does not resolve to `val/1.jpg`.
    """

    def __init__(
        self, directory: str, options: ReaderOptions, subdirectories: Sequence[str] = ()
    ) -> None:
        """`directory` holds the annotations; `subdirectories` are candidate subdirectory names."""
        directory_names = ['', *IMAGE_DIRECTORY_NAMES]
        pairs = [
            pair
            for subdirectory in subdirectories
            for directory_name in directory_names
            for pair in ((directory_name, subdirectory), (subdirectory, directory_name))
        ]
        subpaths = [*(os.path.join(*pair) for pair in pairs), *directory_names]

        def find_roots(base_directories: Sequence[str]) -> list[str]:
            candidates = (
                resolve_child(base, subpath) for base in base_directories for subpath in subpaths
            )
            return list(dict.fromkeys(path for path in candidates if path and os.path.isdir(path)))

        base_directories = [options.images or directory]
        for _ in range(2):  # up from annotations/, and from annotations/xmls/
            if not options.images and ANNOTATION_DIRECTORY_PATTERN.match(
                os.path.basename(base_directories[-1])
            ):
                base_directories.append(os.path.dirname(base_directories[-1]))
        self._base_directory = base_directories[-1]
        self._source_directory = None if options.images else options.source_directory
        self.roots, self._outer_roots = find_roots(base_directories), []
        if options.images:
            self.roots = [*base_directories, *self.roots]
        else:  # lists made with `find` are relative to the working directory at that time
            self._outer_roots = [*find_roots([os.path.dirname(self._base_directory)]), os.getcwd()]
        self.missing: set[str] = set()
        self._directory, self._default_root = directory, base_directories[0]
        self._cache = options.directory_cache
        self._last_rule = (self._default_root, '', False)

    def find(self, names: Sequence[str], reuse_rule: bool = False) -> list[str]:
        """Return each name's path, or the expected path of a missing image.

        `reuse_rule` keeps the last call's rule, if that found any image.
        """
        names = [_sanitize_name(name) for name in names]
        if not (reuse_rule and self._last_rule[2]):
            self._last_rule = self._infer_rule(names, use_listings=True)
        root, prefix, is_confirmed = self._last_rule
        paths, listings = [], {}
        for name in names:
            directory, separator, base_name = name.removeprefix(prefix).rpartition('/')
            if (key := directory + separator) not in listings:
                listings[key] = self._cache.get_listing(os.path.join(root, key))
            listing = listings[key]
            path = listing.find_image(base_name)
            if path is None and not (is_confirmed and listing.exists):
                path = self._search_image(name, root if is_confirmed else None)
            if path is None:
                path = listing.prefix + base_name
                self.missing.add(path)
            paths.append(path)
        return paths

    def find_distinct(self, names: Sequence[str], source: str) -> list[str]:
        """As `find`, but raise if two different names resolve to the same file."""
        paths = self.find(names)
        name_by_path: dict[str, str] = {}
        for name, path in zip(names, paths):
            if (previous_name := name_by_path.setdefault(path, name)) != name:
                shorter_name, longer_name = sorted(
                    (f'/{normalize_name(_sanitize_name(item))}' for item in (name, previous_name)),
                    key=len,
                )
                if not longer_name.endswith(shorter_name):
                    raise UserError(
                        f"{source} names '{previous_name}' and '{name}', but there is only "
                        f'{path}; restore the other, or name the directory above both with '
                        'images (--images).'
                    )
        return paths

    def find_unchecked(self, names: Sequence[str]) -> list[str]:
        """Apply the inferred rule without listing any directory, for lists of millions."""
        names = [_sanitize_name(name) for name in names]
        root, prefix, _ = self._infer_rule(names, use_listings=False)
        root = os.path.join(root, '')
        names = [name.removeprefix(prefix) for name in names]
        return [name if name[:1] == '/' or name[1:3] == ':/' else root + name for name in names]

    def _infer_rule(self, names: Sequence[str], use_listings: bool) -> tuple[str, str, bool]:
        """Return the root, the prefix to remove, and whether any image was found that way."""
        sample = names[:: max(1, len(names) // _SAMPLE_SIZE)]
        rule = self._select_best_rule(sample, self.roots, use_listings)
        # Images inside the source take precedence over equally named ones outside it.
        if (
            use_listings
            and not rule
            and (candidates := [p for name in sample for p in self._find_by_stem(name)])
        ):
            roots = [
                root
                for root in dict.fromkeys(map(os.path.dirname, candidates))
                if all(os.path.isfile(os.path.join(root, name)) for name in sample)
            ]
            return roots[0] if len(roots) == 1 else self._default_root, '', False
        rule = rule or self._select_best_rule(sample, self._outer_roots, use_listings)
        return (*rule, True) if rule else (self._default_root, '', False)

    def _find_by_stem(self, name: str) -> list[str]:
        """Search near the annotations, then in the source, excluding other subsets."""
        paths = self._cache.find_by_stem(name, self._base_directory)
        if paths or not self._source_directory:
            return paths
        split = infer_split(os.path.relpath(self._directory, self._source_directory))
        return [
            path
            for path in self._cache.find_by_stem(name, self._source_directory)
            if not split
            or infer_split(os.path.dirname(path)[len(self._source_directory) :]) in (split, '')
        ]

    def _select_best_rule(
        self, sample: Sequence[str], roots: Sequence[str], use_listings: bool
    ) -> tuple[str, str] | None:
        def exists(path: str) -> bool:
            directory, name = os.path.split(path)
            return (
                bool(self._cache.get_listing(directory).find_image(name))
                if use_listings
                else os.path.isfile(path)
            )

        prefixes = {
            name[: len(name) - len(suffix)]
            for name in sample
            for suffix in iter_path_suffixes(name)
        }
        best_rule, max_match_count = None, 0
        for prefix in sorted(prefixes, key=lambda prefix: (len(prefix), prefix)):
            remainders = [name[len(prefix) :] for name in sample if name.startswith(prefix)]
            for root in roots:
                if max_match_count < len(remainders):
                    match_count = sum(
                        exists(os.path.join(root, remainder)) for remainder in remainders
                    )
                    if match_count > max_match_count:
                        best_rule, max_match_count = (root, prefix), match_count
        return best_rule

    def _search_image(self, name: str, root: str | None) -> str | None:
        """Return the image, under `root` if given, with the longest path suffix of `name`."""
        lookup = partial(self._cache.find_by_stem, scope=root) if root else self._find_by_stem
        key = normalize_name(name)
        paths = lookup(name)
        for suffix in iter_path_suffixes(key) if len(paths) > 1 else ():
            matches = [
                path
                for path in paths
                if normalize_name(path).replace('\\', '/').endswith(f'/{suffix}')
            ]
            if matches:
                paths = matches
                break
        if len(set(map(os.path.realpath, paths))) > 1:
            raise UserError(
                f"'{name}' could be {format_truncated_list(paths)}; set images (--images) "
                'to its directory.'
            )
        return paths[0] if paths else None


def create_file_finder(path: str, options: ReaderOptions) -> ImageFinder:
    """Return the finder for the image names in the annotation file or list `path`."""
    return ImageFinder(os.path.dirname(path), options, get_image_directory_names(path))


def _sanitize_name(name: str) -> str:
    name = name.strip().replace('\\', '/').removeprefix('./')
    # Label Studio refers to local files as /data/local-files/?d=directory/name.jpg.
    return unquote(name.partition('?d=')[2]) if '?d=' in name else name
