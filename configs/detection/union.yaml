combine: union
