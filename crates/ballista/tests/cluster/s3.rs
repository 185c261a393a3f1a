//! A small S3 server on loopback, which serves one file in each bucket and records who asked.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

/// Every bucket's file has this name and the same time.
pub const FILE: &str = "t/0.parquet";

/// A request's bucket, the key that signed it, and its session token.
pub type Signature = (String, String, Option<String>);

pub struct Server {
    pub endpoint: String,
    seen: Arc<Mutex<BTreeSet<Signature>>>,
}

impl Server {
    /// `files` holds the bytes of each bucket's file.
    pub fn start(files: HashMap<String, Vec<u8>>) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let server = Self {
            endpoint: format!("http://{}", listener.local_addr()?),
            seen: Arc::default(),
        };
        let seen = Arc::clone(&server.seen);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if let Err(error) = answer(client, &files, &seen) {
                    eprintln!("The S3 server dropped a request: {error}");
                }
            }
        });
        Ok(server)
    }

    /// The signatures since the last call.
    pub fn take_signatures(&self) -> BTreeSet<Signature> {
        std::mem::take(&mut self.seen.lock())
    }
}

fn answer(
    mut client: TcpStream,
    files: &HashMap<String, Vec<u8>>,
    seen: &Mutex<BTreeSet<Signature>>,
) -> io::Result<()> {
    let lines = BufReader::new(&client).lines().map_while(Result::ok);
    let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let after = |start: &str| Some(lines.iter().find_map(|line| line.split_once(start))?.1);
    let bucket = after(" /").and_then(|path| path.split(['/', '?']).next());
    let (bucket, file) = bucket
        .and_then(|bucket| files.get_key_value(bucket))
        .ok_or_else(|| io::Error::other(format!("no such bucket in {lines:?}")))?;
    let key = after("Credential=").and_then(|scope| scope.split('/').next());
    let token = after("x-amz-security-token: ").map(String::from);
    seen.lock()
        .insert((bucket.clone(), key.unwrap_or_default().into(), token));

    let size = file.len();
    let mut head = format!("ETag: \"{bucket}\"\r\nLast-Modified: Mon, 01 Jan 2024 00:00:00 GMT");
    let listing = format!(
        "<ListBucketResult><Contents><Key>{FILE}</Key><Size>{size}</Size><ETag>\"{bucket}\"</ETag>\
         <LastModified>2024-01-01T00:00:00Z</LastModified></Contents></ListBucketResult>"
    );
    let range = after("range: bytes=").and_then(|range| {
        let (first, last) = range.split_once('-')?;
        Some((first.parse::<usize>().ok()?, last.parse::<usize>().ok()?))
    });
    let (status, body) = if lines[0].contains("list-type=2") {
        ("200 OK", listing.as_bytes())
    } else if let Some((first, last)) = range {
        head += &format!("\r\nContent-Range: bytes {first}-{last}/{size}");
        ("206 Partial Content", &file[first..=last])
    } else {
        ("200 OK", &file[..])
    };
    let length = body.len();
    write!(
        client,
        "HTTP/1.1 {status}\r\n{head}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
    )?;
    match lines[0].starts_with("HEAD") {
        true => Ok(()),
        false => client.write_all(body),
    }
}
