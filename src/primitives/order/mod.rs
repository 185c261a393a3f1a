//! Ordering: the priority queue, selection and sorting.
