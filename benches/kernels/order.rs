use super::{Bench, Error};

pub fn run(_: &Bench) -> Result<(), Error> {
    Ok(())
}
