"""Audio files as FFmpeg's libraries write and read them."""

import io

import av
import numpy as np
import soundfile

from samples import voice


class Pipe:
    """An encoder cannot seek back in it."""

    def __init__(self, file):
        self.write = file.write


def encode(format, codec, seed=0, rate=48_000, layout="mono", is_piped=False, tracks=1, **options):
    """One second."""
    file = io.BytesIO()
    channels = len(av.AudioLayout(layout).channels)
    with av.open(Pipe(file) if is_piped else file, "w", format, options=options) as container:
        streams = [container.add_stream(codec, rate, layout=layout) for _ in range(tracks)]
        for stream in streams:
            stream.bit_rate = 64_000 * channels
        container.start_encoding()  # The header is written before the length is known.
        for number, stream in enumerate(streams):
            samples = np.stack([voice(rate, seed + number + n) for n in range(channels)], axis=1)
            frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
            frame.sample_rate, frame.pts = rate, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def silent_video():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 10, width=16, height=16)
        frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def by_libsndfile(format, subtype=None, samples=48_000, seed=0, **options):
    file = io.BytesIO()
    soundfile.write(file, voice(samples, seed), 48_000, subtype, format=format, **options)
    return file.getvalue()


def ffmpeg_samples(data):
    """Samples by channels."""
    converter = av.AudioResampler("flt")
    with av.open(io.BytesIO(data)) as container:
        frames = [f for frame in container.decode(audio=0) for f in converter.resample(frame)]
    return np.concatenate([frame.to_ndarray().reshape(frame.samples, -1) for frame in frames])
