flag_only: true
