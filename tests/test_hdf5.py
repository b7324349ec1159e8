import h5py
import numpy as np
import pytest

from fednbo import hdf5


def test_a_file_that_the_caller_has_open_is_not_called_damaged(tmp_path):
    with hdf5.creating(path := tmp_path / "file.h5", "toy", 1) as file:
        hdf5.write_header(file, {"rows": 3})
    with h5py.File(path) as theirs:
        with hdf5.opening(path, "toy", 1) as ours:
            assert hdf5.read_header(ours) == {"rows": 3}
        assert theirs.attrs["version"] == 1


@pytest.mark.parametrize("row_length", [1, 40_000])
@pytest.mark.parametrize("is_bytes", [False, True])
def test_rows_are_read_in_any_order_with_gaps_and_repeats(tmp_path, row_length, is_bytes):
    generator = np.random.default_rng(0)
    values = generator.integers(0, 256, (200, row_length), np.uint8)
    if is_bytes:
        values = np.array([row.tobytes() for row in values], object)
    with hdf5.creating(path := tmp_path / "file.h5", "toy", 1) as file:
        hdf5.append(file, "column", values)
    selections = [[], [199], [4, 4, 6], range(200)[::-1], generator.integers(0, 200, 60)]
    with hdf5.opening(path, "toy", 1) as file:
        for rows in (np.array(selection, int) for selection in selections):
            np.testing.assert_array_equal(hdf5.read_rows(file["column"], rows), values[rows])


def test_large_rows_between_the_requested_ones_are_not_read(tmp_path, monkeypatch):
    with hdf5.creating(path := tmp_path / "file.h5", "toy", 1) as file:
        hdf5.append(file, "column", np.ones((40, 100_000), np.uint8))
    read_slice, read_rows = hdf5.read_slice, []

    def record_slice(column, start, stop, text):
        read_rows.extend(range(start, stop))
        return read_slice(column, start, stop, text=text)

    monkeypatch.setattr(hdf5, "read_slice", record_slice)
    with hdf5.opening(path, "toy", 1) as file:
        hdf5.read_rows(file["column"], np.array([30, 2, 3, 9]))
    assert read_rows == [2, 3, 9, 30]
