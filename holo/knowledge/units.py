"""Units of measurement, by the spellings that people type."""

from dataclasses import dataclass
from typing import Any

MAGNITUDES = {"k": 1e3, "K": 1e3, "M": 1e6, "mn": 1e6, "million": 1e6, "B": 1e9, "bn": 1e9, "billion": 1e9}


@dataclass(frozen=True)
class Unit:
    """A value in this unit is `value * factor + offset` in the base unit of its dimension."""

    name: str  # model files store it
    dimension: str
    factor: float
    offset: float = 0.0

    def convert_value(self, value: float, target: "Unit") -> float:
        return (value * self.factor + self.offset - target.offset) / target.factor


# Units whose size depends on the country, such as gallons and tons, are absent.
_SPELLINGS: dict[str, tuple[Any, ...]] = {
    "mm millimeter millimetre": ("length", 1e-3),
    "cm centimeter centimetre": ("length", 1e-2),
    "m meter metre": ("length", 1),
    "km kilometer kilometre": ("length", 1e3),
    'in inch inches "': ("length", 0.0254),
    "ft foot feet '": ("length", 0.3048),
    "yd yard": ("length", 0.9144),
    "mi mile": ("length", 1609.344),
    "mg milligram": ("mass", 1e-3),
    "g gr gram gramme": ("mass", 1),
    "kg kilo kilogram": ("mass", 1e3),
    "oz ounce": ("mass", 28.349523125),
    "lb pound": ("mass", 453.59237),
    "ml milliliter millilitre": ("volume", 1e-3),
    "cl": ("volume", 1e-2),
    "l ltr liter litre": ("volume", 1),
    "m2 m² sqm": ("area", 1),
    "ft2 ft² sqft": ("area", 0.09290304),
    "ha hectare": ("area", 1e4),
    "acre": ("area", 4046.8564224),
    "ms": ("time", 1e-3),
    "sec second": ("time", 1),
    "min minute": ("time", 60),
    "h hr hour": ("time", 3600),
    "km/h kmh kph": ("speed", 1 / 3.6),
    "mph": ("speed", 0.44704),
    "m/s": ("speed", 1),
    "°c ºc c celsius": ("temperature", 1),
    "°f ºf f fahrenheit": ("temperature", 5 / 9, -160 / 9),
}
_UNITS = {
    spelling: Unit(spellings.split()[0], *definition)
    for spellings, definition in _SPELLINGS.items()
    for spelling in spellings.split()
}


def find_unit(text: str) -> Unit | None:
    """Return the unit that `text` names, in any letter case, with or without dots and a plural `s`."""
    name = text.lower().replace(".", "").replace(" ", "")
    if text.strip() in MAGNITUDES:  # `M` is a million, and `m` a metre
        return None
    return _UNITS.get(name) or _UNITS.get(name.removesuffix("s"))
