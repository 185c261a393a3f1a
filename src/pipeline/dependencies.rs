//! Which columns determine which, as joins with unique keys show.

/// For each column, a bit for each other one whose value is the same in all rows that agree in its own. What one
/// determines by way of another is there too. Rows of over 64 columns have none.
#[derive(Clone, Debug, Default)]
pub(crate) struct Dependencies(Vec<u64>);

const MOST_COLUMNS: usize = u64::BITS as usize;

impl Dependencies {
    pub fn determines(&self, column: usize, other: usize) -> bool {
        let bits = self.0.get(column).filter(|_| other < MOST_COLUMNS);
        column == other || bits.is_some_and(|bits| bits >> other & 1 == 1)
    }

    /// Those of so many `columns`, where one `determines` another.
    pub fn new(columns: usize, determines: impl Fn(usize, usize) -> bool) -> Self {
        if columns > MOST_COLUMNS {
            return Self::default();
        }
        let bits = |column| {
            (0..columns).fold(0, |bits, other| {
                bits | u64::from(determines(column, other)) << other
            })
        };
        let mut all = Vec::from_iter((0..columns).map(bits));
        for between in 0..columns {
            let further = all[between];
            let reaching = all.iter_mut().filter(|bits| **bits >> between & 1 == 1);
            reaching.for_each(|bits| *bits |= further);
        }
        Self(all)
    }

    /// Those of columns that each copy one of these, or none.
    pub fn of_copies(&self, sources: &[Option<usize>]) -> Self {
        Self::new(sources.len(), |column, other| {
            let both = sources[column].zip(sources[other]);
            both.is_some_and(|(column, other)| self.determines(column, other))
        })
    }
}
