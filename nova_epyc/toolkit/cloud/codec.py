# SPDX-License-Identifier: Apache-2.0
"""Derives the JSON form of a dataclass or a named tuple from its annotations.

The result is a ``Codec``: a JSON Schema, a loader and a dumper. A loader is
given only data that its schema has accepted. Schemas are of draft 4, in which
1.0 is no integer.
"""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import enum
import inspect
import types
import typing
from typing import Annotated, Any, NamedTuple

from nova_epyc import errors
from nova_epyc.core.topology import cpuset

LARGEST = (1 << 53) - 1

#: Takes a value, and the context that is shared by the whole file.
Convert = Callable[[Any, Any], Any]


def _unchanged(value: Any, context: Any) -> Any:
    return value


@dataclasses.dataclass(frozen=True, eq=False)
class Codec:
    schema: Mapping[str, Any]
    load: Convert = _unchanged
    dump: Convert = _unchanged

    def then(self, convert: Callable[[Any], Any]) -> 'Codec':
        """Return a codec that passes each loaded value through a function."""
        return dataclasses.replace(
            self,
            load=lambda value, context: convert(self.load(value, context)),
        )


def integer(least: int = 0, most: int = LARGEST) -> Codec:
    return Codec({'type': 'integer', 'minimum': least, 'maximum': most})


TEXT = Codec({'type': 'string'})
CPULIST = Codec(
    TEXT.schema,
    lambda text, _: cpuset.parse(text),
    lambda mask, _: cpuset.to_text(mask),
)
_SCALARS = {
    str: TEXT,
    bool: Codec({'type': 'boolean'}),
    int: integer(),
    float: Codec({**integer().schema, 'type': 'number'}),
}

#: Annotations for fields that a plain ``int`` would store wrongly.
CpuList = Annotated[cpuset.Mask, CPULIST]
Positive = Annotated[int, integer(1)]


def nullable(codec: Codec) -> Codec:
    schema = dict(codec.schema)
    if 'null' in schema['type']:
        return codec
    schema['type'] = [schema['type'], 'null']
    if 'enum' in schema:
        schema['enum'] = [*schema['enum'], None]

    def unless_none(convert: Convert) -> Convert:
        return lambda v, context: None if v is None else convert(v, context)

    return Codec(schema, unless_none(codec.load), unless_none(codec.dump))


def array(item: Codec, name: str = '', **keywords: int) -> Codec:
    """Return the codec of a tuple of like items.

    :param name: The array's key, with which an error names a bad item.
    :param keywords: More of the schema, such as ``minItems``.
    """

    def load(items: Sequence[Any], context: Any) -> tuple[Any, ...]:
        loaded = []
        for index, each in enumerate(items):
            try:
                loaded.append(item.load(each, context))
            except (ValueError, errors.TopologyError) as error:
                raise ValueError(f'{name}[{index}]: {error}') from None
        return tuple(loaded)

    return Codec(
        {'type': 'array', 'items': item.schema, **keywords},
        load,
        lambda items, context: [item.dump(each, context) for each in items],
    )


def mapping(value: Codec) -> Codec:
    """Return the codec of a dictionary whose keys are text."""

    def each(convert: Convert) -> Convert:
        return lambda items, context: {
            key: convert(item, context) for key, item in dict(items).items()
        }

    schema = {'type': 'object', 'additionalProperties': value.schema}
    return Codec(schema, each(value.load), each(value.dump))


def pairs(value: Codec) -> Codec:
    """Return the codec of sorted (key, value) pairs, stored as an object."""
    return mapping(value).then(lambda found: tuple(sorted(found.items())))


class Layout(NamedTuple):
    """How a class is stored, where its annotations do not say.

    A field is stored under its name. A file may lack it, or have null for it,
    if it has a default or may be None. A dataclass field with
    ``compare=False`` is not stored: it is the context's attribute of that
    name.
    """

    #: The codecs of fields, by name.
    codecs: Mapping[str, Codec] = {}
    #: Fields that have a default and that every file has, separated by spaces.
    required: str = ''
    #: The keys of fields that are stored under another name.
    keys: Mapping[str, str] = {}
    #: Whether an optional field is left out when it is empty.
    sparse: bool = False
    #: Raises ValueError for a loaded object that contradicts itself.
    check: Callable[[Any], None] | None = None


class _Field(NamedTuple):
    name: str
    key: str
    codec: Codec
    required: bool
    has_default: bool


def derive(hint: Any, layouts: Mapping[type, Layout], name: str = '') -> Codec:
    """Return the codec of a type annotation.

    :param name: The key of the field that has this annotation.
    """
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)

    def argument(index: int) -> Codec:
        return derive(arguments[index], layouts, name)

    if origin is Annotated:
        return typing.cast(Codec, arguments[1])
    if arguments[1:] == (types.NoneType,):
        return nullable(argument(0))
    if origin is Sequence or arguments[1:] == (...,):
        return array(argument(0), name)
    if origin is frozenset and arguments == (str,):
        schema = array(TEXT).schema
        return Codec(schema, lambda v, _: frozenset(v), lambda v, _: sorted(v))
    if origin is Mapping and arguments[0] is str:
        return mapping(argument(1))
    if hint in _SCALARS:
        return _SCALARS[hint]
    if origin is None and issubclass(hint, enum.StrEnum):
        schema = {**TEXT.schema, 'enum': list(map(str, hint))}
        return Codec(schema, lambda text, _: hint(text))
    if dataclasses.is_dataclass(hint) or hasattr(hint, '_fields'):
        return _record(hint, layouts)
    raise TypeError(f'{name}: {hint} needs a codec in the layout of its class')


def _record(cls: Any, layouts: Mapping[type, Layout]) -> Codec:
    layout = layouts.get(cls, Layout())
    from_context = [
        each.name
        for each in getattr(cls, '__dataclass_fields__', {}).values()
        if not each.compare
    ]
    hints = typing.get_type_hints(cls, include_extras=True)
    fields = []
    for name, parameter in inspect.signature(cls).parameters.items():
        if name in from_context:
            continue
        key = layout.keys.get(name, name)
        codec = layout.codecs.get(name) or derive(hints[name], layouts, key)
        has_default = parameter.default is not parameter.empty
        required = name in layout.required.split() or not (
            has_default or types.NoneType in typing.get_args(hints[name])
        )
        codec = codec if required else nullable(codec)
        fields.append(_Field(name, key, codec, required, has_default))

    def load(body: Mapping[str, Any], context: Any) -> Any:
        values = {name: getattr(context, name) for name in from_context}
        for name, key, codec, _, has_default in fields:
            value = body.get(key)
            if value is not None or not has_default:
                values[name] = codec.load(value, context)
        record = cls(**values)
        if layout.check:
            layout.check(record)
        return record

    def dump(record: Any, context: Any) -> dict[str, Any]:
        return {
            key: codec.dump(value, context)
            for name, key, codec, required, _ in fields
            if (value := getattr(record, name))
            or required
            or not layout.sparse
        }

    schema = {
        'type': 'object',
        'required': [each.key for each in fields if each.required],
        'properties': {each.key: each.codec.schema for each in fields},
    }
    return Codec(schema, load, dump)
