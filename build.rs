//! Lists the files in the folders of `kernels/`, which the library embeds. They include each other by name alone.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    let mut list = String::from("&[");
    for folder in fs::read_dir("kernels")? {
        for entry in fs::read_dir(folder?.path()).into_iter().flatten() {
            let path = entry?.path().canonicalize()?;
            if let Some(name) = path
                .file_name()
                .filter(|_| path.extension() == Some("cuh".as_ref()))
            {
                list += &format!("({name:?}, include_str!({path:?})),");
            }
        }
    }
    let folder = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    fs::write(Path::new(&folder).join("headers.rs"), list + "]")
}
