//! Lists the files of `kernels/`, which the library embeds.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    let mut list = String::from("&[");
    for entry in fs::read_dir("kernels")? {
        let path = entry?.path().canonicalize()?;
        if let Some(name) = path
            .file_name()
            .filter(|_| path.extension() == Some("cuh".as_ref()))
        {
            list += &format!("({name:?}, include_str!({path:?})),");
        }
    }
    let folder = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    fs::write(Path::new(&folder).join("headers.rs"), list + "]")
}
