"""`--check_cluster`: test a machine or an allocation before a long run."""
