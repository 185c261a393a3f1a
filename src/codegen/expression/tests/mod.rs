//! The compiler against stock DataFusion, over edge values and seeded random ones.

mod limits;
mod numbers;
mod oracle;
mod texts;
mod times;

/// Each of `templates` once for each of `fillings`, which takes the place of `hole`.
fn fill<T: AsRef<str>, F: ToString>(templates: &[T], hole: &str, fillings: &[F]) -> Vec<String> {
    let filled = fillings.iter().flat_map(|filling| {
        let filling = filling.to_string();
        templates
            .iter()
            .map(move |template| template.as_ref().replace(hole, &filling))
    });
    filled.collect()
}

/// The expressions of a list with a `;` between them.
fn list(expressions: &str) -> Vec<String> {
    expressions
        .split(';')
        .map(|sql| sql.trim().to_owned())
        .collect()
}
