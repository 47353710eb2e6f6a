"""Reading a MuJoCo model, and the archive of it that a run keeps."""

import posixpath
import zlib
from io import BytesIO
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile

import mujoco

from mirage_tl.errors import InputError

_MAIN = "model.xml"
_FOLDERS = ("asset", "mesh", "texture")
_MAX_BYTES = 2**30


def read_mjcf(path: Any) -> mujoco.MjSpec:
    """The model in a file, provided that it compiles. An `.mjz` archive must be self-contained."""
    file = Path(path).expanduser().absolute()
    try:
        if file.suffix.lower() == ".mjz":
            assets = unpacked(file.read_bytes())
            spec = mujoco.MjSpec.from_string(assets.pop(_MAIN).decode(), assets=assets)
        elif file.suffix in (".xml", ".urdf"):
            spec = mujoco.MjSpec.from_file(str(file))
        else:  # MuJoCo chooses its reader by the suffix
            alias = str(file.with_name(f"{file.name}.xml"))
            spec = mujoco.MjSpec.from_file(alias, include={alias: file.read_bytes()})
        spec.compile()
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {error}") from None
    return spec


def packed(spec: mujoco.MjSpec) -> bytes:
    """An `.mjz` archive of the model and its assets, with its includes written out."""
    with TemporaryDirectory() as folder:
        spec.encode(str(path := Path(folder, "model.mjz")), spec.compile())
        return path.read_bytes()


def unpacked(archive: bytes) -> dict[str, bytes]:
    """An archive's files, by plain names. Raises `InputError` if its model reads any other."""
    try:
        return _flattened(archive)
    except (BadZipFile, zlib.error, ElementTree.ParseError) as error:
        raise InputError(f"the model's archive is damaged ({error})") from None


def _flattened(archive: bytes) -> dict[str, bytes]:
    with ZipFile(BytesIO(archive)) as members:
        names = members.namelist()
        if _MAIN not in names or sum(each.file_size for each in members.infolist()) > _MAX_BYTES:
            raise InputError(f"an archive holds a {_MAIN}, and at most {_MAX_BYTES} bytes")
        root, folders = ElementTree.fromstring(members.read(_MAIN)), [""]
        files: dict[str, bytes] = {}
        for compiler in root.iter("compiler"):
            compiler.attrib.pop("strippath", None)
            folders += [compiler.attrib.pop(f"{kind}dir", "") for kind in _FOLDERS]
        for element in root.iter():
            for key, file in [each for each in element.items() if each[0].startswith("file")]:
                places = (posixpath.normpath(posixpath.join(each, file)) for each in folders)
                found = [place for place in places if place in names]
                if not found or element.tag.lower() in ("include", "model"):
                    raise InputError(f"its model reads {file}, which is no asset in the archive")
                element.set(key, name := f"{len(files)}{PurePosixPath(file).suffix}")
                files[name] = members.read(found[-1])
    return files | {_MAIN: ElementTree.tostring(root)}
