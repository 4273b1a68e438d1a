"""Files that are not read: what they are, and how to convert them."""

from collections.abc import Sequence

from cloneward.data.readers.filesystem import File
from cloneward.data.wording import counted, listed

_TO_FOLDERS = "Write its images to one folder a class, with {}."
_TO_PNG = "Convert the images to PNG, with {}."
_TO_CSV = "Put the file names and labels in a CSV file."
_KNOWN = {
    ".pkl .pickle .p .pt .pth .joblib": "pickled, and loading that can run code. Save it as .npz.",
    ".mat": "MATLAB data. Read it with scipy.io.loadmat, and save x and y with numpy.savez.",
    ".safetensors": "safetensors. If it holds images, save them as x and y with numpy.savez.",
    ".tfrecord .tfrecords": "TFRecord. " + _TO_FOLDERS.format("tf.data.TFRecordDataset"),
    ".mdb .lmdb": "LMDB. " + _TO_FOLDERS.format("the lmdb package"),
    ".rec": "MXNet RecordIO. " + _TO_FOLDERS.format("mxnet.recordio"),
    ".beton": "FFCV data. " + _TO_FOLDERS.format("ffcv's Loader"),
    ".db .sqlite": "an SQLite database. " + _TO_FOLDERS.format("sqlite3"),
    ".zarr": "Zarr. Read it with zarr.open, and save x and y with numpy.savez.",
    ".nc": "NetCDF. Read it with xarray, and save x and y with numpy.savez.",
    ".arff": "ARFF. Read it with scipy.io.arff, and save x and y with numpy.savez.",
    ".rds .rdata": "R data. Save it with write.csv, one image a row.",
    ".dcm .dicom": "DICOM. " + _TO_PNG.format("pydicom"),
    ".nii .nii.gz": "NIfTI. " + _TO_PNG.format("nibabel"),
    ".fits": "FITS. " + _TO_PNG.format("astropy"),
    ".dng .cr2 .cr3 .nef .arw .orf .raf .rw2 .pef": "camera raw. " + _TO_PNG.format("rawpy"),
    ".jxl": "JPEG XL. " + _TO_PNG.format("djxl"),
    ".svg .eps .pdf .psd .exr .hdr .tga .ico .pcx": "an image format that is not read. "
    + _TO_PNG.format("ImageMagick"),
    ".mp4 .avi .mov .mkv .webm": "video. Save its frames as PNG, with ffmpeg.",
    ".xlsx .xls .ods": "a spreadsheet. Save it as CSV, in UTF-8.",
    ".json .jsonl": f"JSON, from which labels are not read. {_TO_CSV}",
    ".xml": f"XML, from which labels are not read. {_TO_CSV}",
    ".cls": f"a WebDataset label. {_TO_CSV}",
    ".7z .rar .zst .gz .bz2 .xz": "compressed in a way that is not read. Unpack it.",
}
_BY_SUFFIX = {suffix: text for suffixes, text in _KNOWN.items() for suffix in suffixes.split()}
_NEVER_IMAGES = {
    ".txt",
    ".md",
    ".csv",
    ".tsv",
    ".yaml",
    ".yml",
    ".py",
    ".html",
    ".bak",
    ".orig",
    ".tmp",
    ".part",
}


def other_format(file: File) -> str | None:
    """What the file is, and how to convert it."""
    name = file.path.name.lower()
    if ".tfrecord" in name:  # shards end in their number
        return _BY_SUFFIX[".tfrecord"]
    if any(part.endswith(".zarr") for part in file.name.lower().split("/")):
        return _BY_SUFFIX[".zarr"]
    return _BY_SUFFIX.get(".nii" if name.endswith(".nii.gz") else file.path.suffix.lower())


def may_be_image(file: File) -> bool:
    """Camera raw files must not be tried: Pillow would take their thumbnail for a TIFF."""
    name = file.path.name.lower()
    return not (other_format(file) or file.path.suffix.lower() in _NEVER_IMAGES or name.endswith("~"))


def skipped_note(files: Sequence[File]) -> str:
    by_suffix: dict[str, list[File]] = {}
    for file in files:
        by_suffix.setdefault(file.path.suffix.lower(), []).append(file)
    groups = sorted(by_suffix.values(), key=len, reverse=True)
    kinds = (f"{group[0].path}" + f" and {len(group) - 1:,} like it" * (len(group) > 1) for group in groups)
    known = next((f" {group[0].path} is {text}" for group in groups if (text := other_format(group[0]))), "")
    return f"Skipped {counted(len(files), 'other file')}: {listed(kinds)}.{known}"
