# The built-in pair scorer. To swap it, copy this file, set `scorer` to the name of your class,
# and list that class and any comparisons of your own in `custom`, as module:Class.
weighing:
  scorer: fellegi_sunter
  custom: ""
