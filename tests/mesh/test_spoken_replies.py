"""A reply's transcript holds what was spoken, and the reply lists the rest."""

from helpers import api_of
from realtime import call

CODE = "```python\n" + "".join(f"total_{index} = compute(values[{index}])\n" for index in range(30)) + "```\n"


async def test_a_realtime_transcript_leaves_out_what_was_skipped(mesh):
    async with call(mesh) as line:
        response = await line.respond(say=f"Hello is привет in Moscow. 你好。Try this.\n{CODE}That is all.")
        transcript = response.output[0].content[0].transcript
        assert "".join(event.delta for event in line.all("response.output_audio_transcript.delta")) == transcript
        assert transcript.startswith("Hello is in Moscow. Try this.") and transcript.endswith("That is all.")
        assert "compute" not in transcript and await line.remembered(response.output[0].id) == transcript
        russian, chinese, *code = response.skipped
        assert (russian["scripts"], chinese["text"]) == (["Cyrillic"], "你好。")
        assert "".join(part["text"] for part in code).split() == CODE.split()
        assert "code" in transcript.lower()  # This is the announcement.
        response = await line.respond(say="```sh\nmake demo\n```")
        assert "make demo" in response.output[0].content[0].transcript and "skipped" not in response.to_dict()
        text = "Say <!-- this --> too."
        response = await line.respond(say=text, text_format="plain")
        assert response.output[0].content[0].transcript == text and "skipped" not in response.to_dict()


def test_a_chat_reply_lists_what_was_skipped(mesh):
    schema = {"name": "greeting", "schema": {"const": "Hello is привет in Moscow."}}
    request = {
        "model": "",
        "messages": [{"role": "user", "content": "Greet me."}],
        "modalities": ["text", "audio"],
        "audio": {"voice": "alloy", "format": "pcm16"},
        "response_format": {"type": "json_schema", "json_schema": schema},
    }
    create = api_of(mesh).chat.completions.create
    [skipped] = create(**request).choices[0].skipped
    assert (skipped["text"].strip(), skipped["reason"], skipped["scripts"]) == ("привет", "script", ["Cyrillic"])
    choices = [chunk.choices[0].to_dict() for chunk in create(**request, stream=True)]
    assert [choice["skipped"] for choice in choices if "skipped" in choice] == [[skipped]]
