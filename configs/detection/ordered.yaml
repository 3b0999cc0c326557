combine: ordered
