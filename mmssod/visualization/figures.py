"""Creating matplotlib figures, and validating their output paths."""

from pathlib import Path

from matplotlib.figure import Figure

from mmssod.errors import UserError

SUFFIXES = ('.png', '.jpg', '.pdf', '.svg')


def prepare_output_path(name: str, suffixes: tuple[str, ...] = SUFFIXES) -> Path:
    """Validate the `--output` path and create its directory, before any slow computation."""
    path = Path(name)
    if path.suffix.lower() not in suffixes:
        raise UserError(f'--output must end in one of {", ".join(suffixes)}, not {name}.')
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def create_figure(width: float, height: float) -> Figure:
    """Create a figure of this size in inches without pyplot, so that no display is needed."""
    return Figure((width, height), dpi=150, layout='constrained')
