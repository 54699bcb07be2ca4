"""Connected components and distances in masks.

Volumes are processed slice by slice, since labels or distances for a whole volume take up to four bytes per voxel.
Components are 8-connected in 2D and 26-connected in 3D. `voxel_volumes_ml` is the volume of one voxel of each slice.
"""

import cv2
import numpy as np


def label_components(mask: np.ndarray) -> np.ndarray:
    """Returns the int32 component labels of a 2D boolean `mask`: 0 for the background, then from 1."""
    return np.asarray(cv2.connectedComponents(mask.view(np.uint8))[1], np.int32)


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Dilates a 2D boolean or 0/1 uint8 `mask` with a square kernel, by `radius` pixels. Keeps the dtype."""
    return cv2.dilate(mask.view(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)).view(mask.dtype)


def compute_component_volumes(mask: np.ndarray, voxel_volumes_ml: np.ndarray) -> np.ndarray:
    """Returns the volume in millilitres of each component of a (slices, rows, columns) `mask`."""
    return _find_components(mask, voxel_volumes_ml)[0]


def remove_small_components(mask: np.ndarray, voxel_volumes_ml: np.ndarray, min_volume_ml: float) -> None:
    """Clears the components of a (slices, rows, columns) `mask` that are smaller than `min_volume_ml`, in place."""
    volumes_ml, components_by_slice = _find_components(mask, voxel_volumes_ml)
    for index, components in components_by_slice.items():
        if not (is_large := volumes_ml[components] >= min_volume_ml).all():
            foreground = mask[index] > 0
            mask[index][foreground] = is_large[label_components(foreground)[foreground] - 1]


def _find_components(mask: np.ndarray, voxel_volumes_ml: np.ndarray) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Returns each 3D component's volume and, by slice index, the 3D component of each 2D component.

    The 2D components of all slices are the nodes of a graph, whose edges join those that touch across slices. On
    512 x 512 x 1,000 voxels this takes under 10 MB, where `scipy.ndimage.label` and cc3d take over 400 MB.
    """
    from scipy.sparse import coo_array, csgraph

    node_volumes_ml: list[float] = []
    edges, nodes_by_slice = [np.zeros((2, 0), int)], {}
    previous_foreground = previous_pixel_nodes = np.zeros(0, int)
    for index, mask_slice in enumerate(mask):
        if not mask_slice.any():
            continue
        foreground = mask_slice > 0
        labels = label_components(foreground)[foreground] - 1
        pixel_nodes = labels + len(node_volumes_ml)
        nodes_by_slice[index] = np.arange(len(node_volumes_ml), pixel_nodes.max() + 1)
        node_volumes_ml.extend(np.bincount(labels) * voxel_volumes_ml[index])
        if index - 1 in nodes_by_slice:
            # Nodes of adjacent slices are connected exactly if they share a component of the slices' union.
            union_labels = label_components(foreground | previous_foreground)
            groups = np.r_[union_labels[previous_foreground], union_labels[foreground]]
            members, nodes = (
                np.r_[previous_pixel_nodes, pixel_nodes],
                np.r_[nodes_by_slice[index - 1], nodes_by_slice[index]],
            )
            representatives, node_groups = np.zeros(groups.max() + 1, int), np.zeros(len(nodes), int)
            representatives[groups], node_groups[members - nodes[0]] = members, groups
            edges.append(np.stack([nodes, representatives[node_groups]]))
        previous_foreground, previous_pixel_nodes = foreground, pixel_nodes
    endpoints = np.concatenate(edges, axis=1)
    graph = coo_array((np.ones(endpoints.shape[1], bool), tuple(endpoints)), shape=(len(node_volumes_ml),) * 2)
    components = csgraph.connected_components(graph, directed=False)[1]
    components_by_slice = {index: components[nodes] for index, nodes in nodes_by_slice.items()}
    return np.bincount(components, node_volumes_ml), components_by_slice


def count_near_surface(
    lesion: np.ndarray, lung: np.ndarray, positions_mm: np.ndarray, pixel_spacing_mm: np.ndarray, max_distance_mm: float
) -> np.ndarray:
    """Returns, per slice, the number of `lesion` voxels within `max_distance_mm` in 3D of a voxel outside `lung`.

    `positions_mm` are the slices' positions, and `pixel_spacing_mm` is the spacing of rows and columns. The border of
    the array does not count as a surface.
    """
    counts = np.zeros(len(lesion), int)
    distance_maps: dict[int, np.ndarray] = {}  # in-plane, by slice index
    for index, lesion_slice in enumerate(lesion):
        if not lesion_slice.any():
            continue
        gaps_mm = np.abs(positions_mm - positions_mm[index])
        neighbors = [int(neighbor) for neighbor in np.argsort(gaps_mm) if gaps_mm[neighbor] <= max_distance_mm + 1e-4]
        distance_maps = {neighbor: distance_maps[neighbor] for neighbor in neighbors if neighbor in distance_maps}
        interior = np.flatnonzero(lesion_slice)
        pixel_count = len(interior)
        for neighbor in neighbors:
            if neighbor not in distance_maps:
                distance_maps[neighbor] = _compute_distance_map(lung[neighbor], pixel_spacing_mm)
            radius_mm = np.sqrt(max(max_distance_mm**2 - gaps_mm[neighbor] ** 2, 0))
            interior = interior[distance_maps[neighbor].take(interior) > radius_mm + 1e-4]
            if not len(interior):
                break
        counts[index] = pixel_count - len(interior)
    return counts


def propagate_labels(labels: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Returns the 2D `labels` inside the boolean `region`, where each unlabelled pixel takes the nearest label."""
    if (region & (labels == 0)).any() and labels.any():
        unlabelled = (labels == 0).view(np.uint8)
        nearest = cv2.distanceTransformWithLabels(unlabelled, cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL)[1]
        labels = labels[labels > 0][nearest - 1]
    return labels * region


def _compute_distance_map(mask: np.ndarray, pixel_spacing_mm: np.ndarray) -> np.ndarray:
    """Returns each pixel's Euclidean distance in millimetres to the background of a 2D `mask`."""
    # OpenCV is ten times as fast as SciPy, but supports only square pixels.
    if np.isclose(pixel_spacing_mm[0], pixel_spacing_mm[1], rtol=1e-3) or mask.all():
        return cv2.distanceTransform(mask, cv2.DIST_L2, cv2.DIST_MASK_PRECISE) * np.float32(pixel_spacing_mm[0])
    from scipy import ndimage

    return ndimage.distance_transform_edt(mask, pixel_spacing_mm).astype(np.float32)
