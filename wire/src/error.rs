/// Why a stream cannot be read.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bytes end inside a frame, a message or a value.
    #[error("the stream is truncated")]
    Truncated,
    /// A frame's bytes are not the ones that were written.
    #[error("a frame is corrupt: its checksum does not match")]
    Checksum,
    /// The bytes break a rule of the format.
    #[error("the stream is corrupt: {0}")]
    Corrupt(&'static str),
    /// A declared size is past the format's limit. Nothing of that size was allocated.
    #[error("the stream is corrupt: it declares {declared} {what}, and the limit is {limit}")]
    TooLarge {
        /// What was counted.
        what: &'static str,
        /// The count in the stream.
        declared: u64,
        /// The largest count that the format allows there.
        limit: u64,
    },
    /// A newer release wrote the stream.
    #[error(
        "the stream has format version {0}, and this release reads up to version {max}; upgrade pgmi",
        max = crate::FORMAT_VERSION
    )]
    VersionTooNew(u64),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
