//! What stands in for a cubin: a shared object with the source that it was built from.
//!
//! The source travels along so that it can be recorded when it is loaded from a cache. An image is
//! `MAGIC`, the number of its files, and then each one's name and contents, after their lengths.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{fs, io, slice};

const MAGIC: [u8; 8] = *b"EMULATED";

#[derive(Clone, Hash)]
pub struct File {
    name: String,
    contents: Vec<u8>,
}

impl File {
    pub fn new(name: &str, contents: impl Into<Vec<u8>>) -> Self {
        Self {
            name: name.into(),
            contents: contents.into(),
        }
    }

    pub fn write_to(&self, folder: &Path) -> io::Result<()> {
        fs::write(folder.join(&self.name), &self.contents)
    }
}

/// `program.cu`, its headers, and `options`, which holds one a line.
#[derive(Hash)]
pub struct Source(pub Vec<File>);

impl Source {
    pub fn write_to(&self, folder: &Path) -> io::Result<()> {
        self.0.iter().try_for_each(|file| file.write_to(folder))
    }

    /// Writes the files to a folder of their own under `parent`, unless they are there already.
    pub fn record(&self, parent: &Path) -> io::Result<()> {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        let folder = parent.join(format!("{:016x}", hasher.finish()));
        if folder.exists() {
            return Ok(());
        }
        fs::create_dir_all(parent)?;
        let draft = tempfile::tempdir_in(parent)?;
        self.write_to(draft.path())?;
        match fs::rename(draft.path(), &folder) {
            Err(_) if folder.exists() => Ok(()),
            outcome => outcome,
        }
    }
}

pub fn encode(source: &Source, object: Vec<u8>) -> Vec<u8> {
    let object = File::new("program.so", object);
    let mut image = [MAGIC, (source.0.len() as u64 + 1).to_ne_bytes()].concat();
    for file in source.0.iter().chain([&object]) {
        for part in [file.name.as_bytes(), &file.contents] {
            image.extend((part.len() as u64).to_ne_bytes());
            image.extend(part);
        }
    }
    image
}

/// The source and the shared object, if `image` is one of the emulator's.
///
/// # Safety
/// `image` must be at least 8 bytes long, and whole if it starts as an image does.
pub unsafe fn decode(image: *const u8) -> Option<(Source, Vec<u8>)> {
    let mut next = image;
    // SAFETY: a whole image holds as many bytes as its lengths say.
    let mut take = |length: usize| unsafe {
        let bytes = slice::from_raw_parts(next, length);
        next = next.add(length);
        bytes
    };
    if take(8) != MAGIC {
        return None;
    }
    let number = |bytes: &[u8]| Some(u64::from_ne_bytes(bytes.try_into().ok()?) as usize);
    let mut files = Vec::new();
    for _ in 0..number(take(8))? {
        let mut part = || number(take(8)).map(&mut take);
        files.push(File::new(str::from_utf8(part()?).ok()?, part()?));
    }
    let object = files.pop()?.contents;
    Some((Source(files), object))
}
