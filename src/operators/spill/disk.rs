//! The file of one store. A block in it is its words, then its text.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, resources_datafusion_err};
use datafusion::execution::{SpillFile, SpillWriter};
use datafusion::physical_plan::metrics::SpillMetrics;

use super::part::{Block, Place};
use super::{BLOCK_BYTES, Host};
use crate::column::{EntryPacking, HostEntries};

pub(super) struct Disk {
    writer: BufWriter<Box<dyn SpillWriter>>,
    written: Written,
    bytes: u64,
    metrics: SpillMetrics,
}

/// A file that is read at any place, and removed when it is dropped.
pub(super) struct Written {
    file: File,
    _owner: Arc<dyn SpillFile>,
}

/// The disk manager's limit comes as an error of the writer too.
pub(super) fn no_room(error: std::io::Error) -> DataFusionError {
    resources_datafusion_err!("rows from the GPU could not be spilled: {error}")
}

impl Host {
    /// A new file, and the same for reading.
    pub(super) fn create_file(&self) -> Result<(Arc<dyn SpillFile>, File)> {
        let owner = self.disks.create_tmp_file("spilling rows from the GPU")?;
        let path = owner.path().ok_or_else(|| {
            resources_datafusion_err!(
                "rows from the GPU spill only to local files. Raise DataFusion's memory limit, \
                 or run SET cuda.mode = 'off'"
            )
        })?;
        let file = File::open(path)?;
        self.written.spill_file_count.add(1);
        Ok((owner, file))
    }
}

impl Disk {
    pub fn new(host: &Host) -> Result<Self> {
        let (owner, file) = host.create_file()?;
        Ok(Self {
            writer: BufWriter::with_capacity(8 * BLOCK_BYTES, owner.open_writer()?),
            written: Written {
                file,
                _owner: owner,
            },
            bytes: 0,
            metrics: host.written.clone(),
        })
    }

    /// Appends `blocks`, small ones joined, and notes their places.
    pub fn write(
        &mut self,
        mut blocks: &[(Arc<EntryPacking>, HostEntries)],
        places: &mut Vec<Block>,
    ) -> Result<()> {
        while let Some((packing, _)) = blocks.first() {
            let (mut words, mut text, mut count) = (0, 0, 0);
            while let Some((own, block)) = blocks.get(count)
                && Arc::ptr_eq(own, packing)
                && packing.whole_bytes(words) + text < BLOCK_BYTES
            {
                self.writer
                    .write_all(bytemuck::cast_slice(&block.words))
                    .map_err(no_room)?;
                (words, text) = (words + block.words.len(), text + block.text.len());
                count += 1;
            }
            for (_, block) in blocks.split_off(..count).unwrap_or_default() {
                self.writer.write_all(&block.text).map_err(no_room)?;
            }
            places.push(Block {
                packing: Arc::clone(packing),
                place: Place::OnDisk {
                    offset: self.bytes,
                    words,
                    text,
                },
            });
            self.bytes += (8 * words + text) as u64;
            self.metrics.spilled_bytes.add(8 * words + text);
            self.metrics.spilled_rows.add(words / packing.layout.words);
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Arc<Written>> {
        self.writer.flush().map_err(no_room)?;
        self.writer.get_mut().finish()?;
        Ok(Arc::new(self.written))
    }
}

impl Written {
    pub fn read(&self, offset: u64, words: usize, text: usize) -> Result<HostEntries> {
        let (mut words, mut text) = (vec![0; words], vec![0; text]);
        let bytes = bytemuck::cast_slice_mut(&mut words);
        self.file.read_exact_at(bytes, offset)?;
        self.file
            .read_exact_at(&mut text, offset + bytes.len() as u64)?;
        Ok(HostEntries { words, text })
    }
}
