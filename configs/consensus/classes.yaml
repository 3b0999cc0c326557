answers: classes
