"""Accessors for what a plot has drawn."""

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex
from matplotlib.quiver import Quiver


def get_line_segments(ax):
    """Return the segments (segments, 2, 2) of the only `LineCollection` in `ax`."""
    (collection,) = (artist for artist in ax.collections if isinstance(artist, LineCollection))
    return np.array(collection.get_segments())


def get_quiver(ax):
    (quiver,) = (artist for artist in ax.collections if isinstance(artist, Quiver))
    return quiver


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def get_legend_colors(ax):
    """Return the hexadecimal colour of each marker in the legend, by its label."""
    handles = zip(get_legend_labels(ax), ax.get_legend().legend_handles, strict=True)
    return {label: to_hex(handle.get_facecolor()[0]) for label, handle in handles}


def get_texts(axes):
    """Return the title and the other texts of each of `axes`."""
    return [text.get_text() for ax in np.ravel(axes) for text in (ax.title, *ax.texts)]
