//! Protobuf over gRPC, with buffers that start small.

use std::marker::PhantomData;

use prost::Message;
use tonic::codec::BufferSettings;
use tonic_prost::{ProstCodec, ProstDecoder, ProstEncoder};

/// Each host keeps a stream open whose messages are mostly heartbeats, and tonic's own size is 8 KiB each way. A buffer
/// grows to fit a larger message.
const FIRST_BUFFER_BYTES: usize = 256;
/// Messages that are ready together go out in pieces of about this size, as by tonic's own setting.
const BATCH_BYTES: usize = 32 << 10;

/// What the generated clients and servers use. It sends `T` and receives `U`.
#[derive(Default)]
pub(crate) struct Codec<T, U>(PhantomData<(T, U)>);

impl<T: Message + 'static, U: Message + Default + 'static> tonic::codec::Codec for Codec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = ProstDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstCodec::<T, U>::raw_encoder(BufferSettings::new(FIRST_BUFFER_BYTES, BATCH_BYTES))
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstCodec::<T, U>::raw_decoder(BufferSettings::new(FIRST_BUFFER_BYTES, BATCH_BYTES))
    }
}
