answers: auto
