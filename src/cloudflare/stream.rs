//! Bodies, read and written without passing through WebAssembly's memory.

use js_sys::{Promise, Uint8Array};
use wasm_bindgen::prelude::*;
use web_sys::{
    ReadableStream, ReadableStreamByobReader, ReadableStreamReadResult, TransformStream,
    WritableStreamDefaultWriter,
};
use worker_sys::FixedLengthStream;

use super::{
    executor::await_promise,
    js::{self, JsResult, OrError},
};
use crate::{
    error::{ErrorKind, Result},
    platform::{ByteSink, ByteStream},
};

pub struct JsStream {
    /// `None` for a WebSocket.
    pub readable: Option<ReadableStream>,
    /// The request or response that it came with, or `undefined`.
    pub message: JsValue,
    /// Whether `message` is a response that an app in this isolate made.
    pub is_from_app: bool,
    reader: Option<ReadableStreamByobReader>,
    pending_read: Option<Promise>,
    /// The last read's buffer, if its bytes were copied out of it.
    spare_buffer: Option<Uint8Array>,
}

impl JsStream {
    pub fn new(readable: Option<ReadableStream>, message: JsValue) -> Self {
        Self {
            readable,
            message,
            is_from_app: false,
            reader: None,
            pending_read: None,
            spare_buffer: None,
        }
    }

    /// `reader` has the interface of a BYOB reader, and locks the stream only when it is first used.
    pub fn set_app_reader(&mut self, reader: ReadableStreamByobReader) {
        (self.is_from_app, self.reader) = (true, Some(reader));
    }

    fn get_reader(&mut self) -> JsResult<&ReadableStreamByobReader> {
        let reader = match (self.reader.take(), &self.readable) {
            (Some(reader), _) => reader,
            (None, Some(readable)) => ReadableStreamByobReader::new(readable)?,
            (None, None) => return Err(JsError::new("a WebSocket has no body to read").into()),
        };
        Ok(self.reader.insert(reader))
    }

    async fn read_chunk(&mut self, max_bytes: u32) -> JsResult<Option<Uint8Array>> {
        let pending_read = match self.pending_read.clone() {
            Some(pending_read) => pending_read,
            None => {
                let spare_buffer =
                    self.spare_buffer.take().filter(|buffer| buffer.length() == max_bytes);
                let buffer = spare_buffer.unwrap_or_else(|| Uint8Array::new_with_length(max_bytes));
                self.get_reader()?.read_with_array_buffer_view(&buffer)
            }
        };
        self.pending_read = Some(pending_read.clone());
        let result: ReadableStreamReadResult = await_promise(pending_read).await?.unchecked_into();
        self.pending_read = None;
        if result.get_done() == Some(true) {
            return Ok(None);
        }
        // A view keeps its whole buffer alive, and a call to an object would copy all of it.
        let chunk: Uint8Array = result.get_value().unchecked_into();
        let (buffer, length) = (chunk.buffer(), chunk.length());
        if buffer.byte_length() == length {
            return Ok(Some(chunk));
        }
        self.spare_buffer = Some(Uint8Array::new(&buffer));
        Ok(Some(chunk.slice(0, length)))
    }
}

impl ByteStream<Uint8Array> for JsStream {
    async fn read(&mut self, max_bytes: u64) -> Result<Option<Uint8Array>> {
        self.read_chunk(max_bytes as u32).await.or_error(ErrorKind::Stream)
    }

    fn cancel(mut self) {
        if let Ok(reader) = self.get_reader() {
            js::ignore_rejection(reader.cancel());
        }
    }
}

pub fn create_pipe(length: Option<u64>) -> JsResult<(JsStream, WritableStreamDefaultWriter)> {
    let pipe: TransformStream = match length {
        Some(length) => FixedLengthStream::new_big_int(length.into())?.unchecked_into(),
        None => js::IdentityTransformStream::new()?.into(),
    };
    Ok((JsStream::new(Some(pipe.readable()), JsValue::UNDEFINED), pipe.writable().get_writer()?))
}

impl ByteSink<Uint8Array> for WritableStreamDefaultWriter {
    async fn write(&mut self, chunk: Uint8Array) -> Result<()> {
        await_promise(self.write_with_chunk(&chunk)).await.map(drop).or_error(ErrorKind::Stream)
    }

    fn close(self) {
        js::ignore_rejection(WritableStreamDefaultWriter::close(&self));
    }

    fn abort(self) {
        js::ignore_rejection(self.abort_with_reason(&js_sys::Error::new("the body is truncated")));
    }
}
