//! Holds the layering of `docs/internals/architecture.md`.

/// Each uses only those after it.
const LAYERS: [&str; 18] = [
    "distributed",
    "session",
    "planner",
    "plan",
    "operators",
    "source",
    "cache",
    "pipeline",
    "codegen",
    "column",
    "primitives",
    "ir",
    "device",
    "settings",
    "chunks",
    "cancel",
    "copies",
    "printed",
];

#[test]
fn each_folder_uses_only_those_below_it() {
    let mut imports = 0;
    for path in glob::glob("src/**/*.rs").unwrap().map(Result::unwrap) {
        let name = path.iter().nth(1).unwrap().to_str().unwrap();
        let (name, text) = (
            name.trim_end_matches(".rs"),
            std::fs::read_to_string(&path).unwrap(),
        );
        if ["lib", "layers"].contains(&name) {
            continue;
        }
        let own = LAYERS.iter().position(|layer| *layer == name);
        let allowed = &LAYERS[own.unwrap_or_else(|| panic!("{name} is no layer"))..];
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let escape =
            "super::".repeat(path.iter().count() - 1 - usize::from(path.ends_with("mod.rs")));
        assert!(
            !code.contains(&escape),
            "{path:?} leaves its folder by {escape}"
        );
        for used in code.split("crate::").skip(1) {
            let used = used.split(|c: char| !c.is_alphanumeric()).next().unwrap();
            assert!(allowed.contains(&used), "{path:?} uses crate::{used}");
            imports += 1;
        }
    }
    assert!(imports > 100, "the sources were not found");
}
