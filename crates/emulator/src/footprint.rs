//! Works out each kernel's static shared memory, from the program's assembly text.
//!
//! As on a card, that is every `__shared__` variable of every function that the kernel can call.

use std::collections::{HashMap, HashSet};

use crate::translate::is_name_part;

/// How the names of the functions in the table of kernels start.
const LAUNCHER: &str = "_ZN8emulator8Launcher";

/// Assembly text that defines `emulator_static_shared`: a size for each kernel of the table.
pub fn static_shared_table(assembly: &str) -> String {
    let mut sizes = HashMap::new();
    let mut mentions: HashMap<&str, Vec<&str>> = HashMap::new();
    let (mut symbol, mut launchers) = ("", Vec::new());
    for line in assembly.lines() {
        let mut words = line
            .split(|c| !is_name_part(c))
            .filter(|word| !word.is_empty());
        if line.starts_with(is_name_part) {
            symbol = words.next().unwrap_or_default();
        } else if line.starts_with("\t.comm") {
            let (name, size) = (words.nth(1), words.next());
            sizes.extend(name.zip(size.and_then(|size| size.parse::<usize>().ok())));
        } else if line.starts_with("\t.") {
            // Other directives matter only where they put an address in the table.
            if line.starts_with("\t.quad") || line.starts_with("\t.xword") {
                launchers.extend(words.filter(|word| word.starts_with(LAUNCHER)));
            }
        } else {
            mentions.entry(symbol).or_default().extend(words);
        }
    }
    let mut table = String::from(".data\n.balign 8\nemulator_static_shared:\n");
    // A launcher's list of argument sizes is in the table too, and has no instructions.
    launchers.retain(|name| mentions.contains_key(name));
    for launcher in launchers {
        let (mut reached, mut unread) = (HashSet::new(), vec![launcher]);
        while let Some(symbol) = unread.pop() {
            let named = mentions.get(symbol).into_iter().flatten().copied();
            unread.extend(named.filter(|name| reached.insert(*name)));
        }
        let bytes: usize = reached.iter().filter_map(|name| sizes.get(name)).sum();
        table += &format!(".quad {bytes}\n");
    }
    table
}
