"""The built-in grader: find a response's answer and compare it with the gold.

A response passes through these stages, each of which uses only the ones before it:

1. `extraction` and `boxes` find the answer's text, and `denial` checks the text beside it. `golds` reads the gold's.
2. `canonical` reduces both texts to one dialect of LaTeX. `question` reads the problem's formulas, nouns and options.
3. `claims` settles the one value that each text states, without the names, chains and words around it.
4. `reading` reads that value as a quantity, a list, a set of reals, a relation or a token such as "yes".
5. `comparison` compares two readings of one kind, and asks `algebra` about what is symbolic.
6. `marking` also asks whether the answer is worked out (`working`) and is no copy of the question (`copies`).

`grader` is the way in. It runs the stages through `equivalence`, and gives the cases that need algebra to a `worker`.
"""
