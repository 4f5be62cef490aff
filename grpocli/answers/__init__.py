"""The built-in grader: find a response's answer and compare it with the gold.

A response passes through these stages, each of which uses only the ones before it:

1. `extraction` and `boxes` find the answer's text, and `denial` checks the text beside it. `golds` reads the gold's.
2. `normalise` reduces both texts to one dialect of LaTeX.
3. `claims` settles the one value that each text states, without the names, chains and words around it.
4. `reading` reads that value as a quantity, a list, a set of reals, a relation or a token such as "yes".
5. `equivalence` compares two readings of one kind, and asks `algebra` about what is symbolic.

`grader` is the way in. It runs the stages, and gives the cases that need algebra to a `worker`.
"""
