//! Tokenizers, chat templates and files of examples.

use std::fs;

use flodl_models::{Example, Message, TextStream, Tokenizer};
use serde_json::json;
use serial_test::serial;

use crate::command::Fallible;
use crate::tiny::{Tiny, assert_refused, ids};

/// The one that Python had.
pub fn conversation() -> Vec<Message> {
    let turns = [
        ("system", "Be brief"),
        ("user", " größe? "),
        ("assistant", "日本 "),
        ("user", "why"),
        ("assistant", "so"),
    ];
    turns.map(|(role, content)| Message::new(role, content)).into()
}

fn learnt(tokenizer: &Tokenizer, example: &Example) -> String {
    tokenizer.decode(&Vec::from_iter(example.counted())).unwrap()
}

#[test]
#[serial]
fn a_conversation_has_the_tokens_and_the_answers_that_it_has_in_transformers() -> Fallible<()> {
    let tiny = Tiny::new("chat")?;
    tiny.files().tokenizer()?.save(tiny.path("saved"))?;
    for folder in ["", "saved"] {
        let tokenizer = flodl_models::Pretrained::open(tiny.path(folder))?.tokenizer()?;
        assert_eq!(tokenizer.encode_chat(&conversation()[..4])?, ids(&tiny.expected("prompt")));
        let example = tokenizer.chat_example(&conversation())?;
        assert_eq!(example.tokens(), ids(&tiny.expected("tokens")));
        assert_eq!(Vec::from_iter(example.counted()), ids(&tiny.expected("counted")));
    }
    Ok(())
}

#[test]
#[serial]
fn an_answer_is_found_whatever_it_says() -> Fallible<()> {
    let tokenizer = Tiny::new("chat")?.files().tokenizer()?;
    for answer in ["", "ASSISTANT", "(last) same", "\u{1}", "{{ bos_token }}"] {
        let example =
            tokenizer.chat_example(&[Message::user(answer), Message::assistant(answer)])?;
        assert_eq!(learnt(&tokenizer, &example), format!("{answer}<|end|>"));
    }
    Ok(())
}

#[test]
#[serial]
fn all_that_follows_the_prompt_is_learnt_and_a_template_reads_its_variables() -> Fallible<()> {
    let tiny = Tiny::new("chat")?;
    let template = "{% for own in messages %}{{ own.role }}:{{ '(hm)' if own.role == 'assistant' }}\
        {{ own.content }}{{ eos_token }}{% endfor %}\
        {% if add_generation_prompt %}assistant:{{ '(hm)' if thinks is false }}{% endif %}";
    fs::write(tiny.path("chat_template.jinja"), template)?;
    let (tokenizer, messages) =
        (tiny.files().tokenizer()?, [Message::user("a"), Message::assistant("b")]);
    assert_eq!(learnt(&tokenizer, &tokenizer.chat_example(&messages)?), "(hm)b<|end|>");
    let tokenizer = tokenizer.template_variable("thinks", false);
    assert_eq!(learnt(&tokenizer, &tokenizer.chat_example(&messages)?), "b<|end|>");
    Ok(())
}

#[test]
#[serial]
fn llama_2s_tokenizer_puts_no_space_after_a_special_token() -> Fallible<()> {
    let tiny = Tiny::new("chat")?;
    let file = json!({
        "added_tokens": [{
            "id": 0, "content": "</s>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }],
        "normalizer": { "type": "Sequence", "normalizers": [
            { "type": "Prepend", "prepend": "▁" },
            { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
        ] },
        "model": { "type": "BPE", "vocab": { "</s>": 0, "▁": 1, "a": 2 }, "merges": [] },
    });
    fs::write(tiny.path("tokenizer.json"), file.to_string())?;
    tiny.set("tokenizer_config.json", "tokenizer_class", "LlamaTokenizer")?;
    assert_eq!(tiny.files().tokenizer()?.encode("a a</s>a")?, [1, 2, 1, 2, 0, 2]);
    tiny.set("tokenizer_config.json", "legacy", true)?;
    assert_eq!(tiny.files().tokenizer()?.encode("a a</s>a")?, [1, 2, 1, 2, 0, 1, 2]);
    Ok(())
}

#[test]
#[serial]
fn a_damaged_tokenizer_is_an_error() -> Fallible<()> {
    for (key, value) in [
        ("decoder", json!({ "type": "ByteLevel", "add_prefix_space": 3 })),
        ("normalizer", json!({ "type": "Precompiled", "precompiled_charsmap": "" })),
        (
            "post_processor",
            json!({
                "type": "TemplateProcessing",
                "single": [{ "SpecialToken": { "id": "missing", "type_id": 0 } }],
                "pair": [],
                "special_tokens": {},
            }),
        ),
    ] {
        let tiny = Tiny::new("chat")?;
        tiny.set("tokenizer.json", key, value)?;
        assert_refused(tiny.files().tokenizer().and_then(|own| own.encode("a")), "okenizer");
    }
    Ok(())
}

#[test]
#[serial]
fn a_template_that_fails_or_is_missing_is_an_error() -> Fallible<()> {
    let tiny = Tiny::new("chat")?;
    let prompt =
        || tiny.files().tokenizer()?.chat_prompt(&[Message::user("a"), Message::system("b")]);
    assert_refused(prompt(), "the system message must be first");
    fs::remove_file(tiny.path("chat_template.jinja"))?;
    assert_refused(prompt(), "no chat template");
    tiny.set("tokenizer_config.json", "chat_template", "{% if %}")?;
    assert_refused(prompt(), "syntax error");
    tiny.set(
        "tokenizer_config.json",
        "chat_template",
        "{{ messages[0].content | tojson }} {{ strftime_now('%%') }}",
    )?;
    assert_eq!(prompt()?, "\"a\" %");
    Ok(())
}

#[test]
#[serial]
fn a_file_of_examples_is_read_however_it_was_saved() -> Fallible<()> {
    let tiny = Tiny::new("chat")?;
    let (tokenizer, path) = (tiny.files().tokenizer()?, tiny.path("data.jsonl"));
    let text = r#"{"id": 1, "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "ö"}]}

{"text": "one\ntwo"}
{"prompt": "2 + 2 =", "completion": " 4"}
"#;
    let in_utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let others = [
        text.trim_end().into(),
        format!("\u{feff}{text} \n").replace('\n', "\r\n"),
        text.replace('\n', "\r"),
    ];
    for bytes in others.map(String::into_bytes).into_iter().chain([in_utf16]) {
        fs::write(&path, bytes)?;
        let found = Vec::from_iter(
            tokenizer.read_examples(&path)?.iter().map(|own| learnt(&tokenizer, own)),
        );
        assert_eq!(found, ["ö<|end|>", "ne\ntwo<|end|>", " 4<|end|>"]);
    }
    fs::write(tiny.path("book.TXT"), "{one\r\n\r\ntwo")?;
    assert_eq!(
        learnt(&tokenizer, &tokenizer.read_examples(tiny.path("book.TXT"))?[0]),
        "one\n\ntwo<|end|>"
    );
    Ok(())
}

#[test]
#[serial]
fn a_bad_line_is_named_by_its_number() -> Fallible<()> {
    let tiny = Tiny::new("chat")?;
    let (tokenizer, path) = (tiny.files().tokenizer()?, tiny.path("data.jsonl"));
    for (line, words) in [
        (&br#"{"text": "cut"#[..], "this is not JSON"),
        (b"{\"text\": \"caf\xe9\"}", "this is not text in UTF-8"),
        (br#"{"content": "a"}"#, "expected an object with"),
        (b"[1]", "expected an object with"),
        (br#"{"text": ""}"#, "there is nothing to learn"),
        (br#"{"messages": [{"role": "user", "content": "a"}]}"#, "there is nothing to learn"),
        (br#"{"messages": [{"role": "gpt", "content": "a"}]}"#, "the role \"gpt\""),
        (br#"{"messages": [{"role": "user", "content": null}]}"#, "a message needs"),
        (
            br#"{"messages": [{"role": "assistant", "content": "", "tool_calls": [1]}]}"#,
            "a message has `tool_calls`",
        ),
    ] {
        fs::write(&path, [b"{\"text\": \"fine\"}\r\n\r\n", line].concat())?;
        assert_refused(tokenizer.read_examples(&path), &format!("data.jsonl: line 3: {words}"));
    }
    fs::write(&path, "\n \n")?;
    assert_refused(tokenizer.read_examples(&path), "there is no example");
    Ok(())
}

#[test]
#[serial]
fn a_stream_gives_whole_characters_as_soon_as_it_has_them() -> Fallible<()> {
    let tokenizer = Tiny::new("chat")?.files().tokenizer()?;
    let (mut stream, text) =
        (TextStream::after(&tokenizer.encode("日本語")?), "a🙂 ö日本語é<|end|>");
    let pieces = tokenizer.encode(text)?.into_iter().map(|token| stream.push(&tokenizer, token));
    let mut pieces = pieces.collect::<flodl::Result<Vec<_>>>()?;
    pieces.retain(|piece| !piece.is_empty());
    assert_eq!(pieces, ["a", "🙂", " ", "ö", "日", "本", "語", "é", "<|end|>"]);
    Ok(())
}

#[test]
#[serial]
fn pairs_are_padded_and_cut_and_a_token_beyond_the_model_is_refused() -> Fallible<()> {
    let tiny = Tiny::new("bert")?;
    let input =
        tiny.files().tokenizer()?.max_length(7)?.encode_pairs(&[("a", "b"), ("abcdef", "gh")])?;
    assert_eq!(ids(&input.tokens), [2, 5, 3, 6, 3, 0, 0, 2, 5, 32, 3, 11, 38, 3]);
    assert_eq!(ids(&input.segments.unwrap()), [0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 0, 1, 1, 1]);
    assert!(input.mask.unwrap().equal(&input.tokens.ne(0)?)?);
    assert_refused(tiny.files().tokenizer()?.max_length(1), "no room");
    tiny.set("config.json", "vocab_size", 6)?;
    assert_refused(tiny.files().tokenizer()?.encode("b"), "token 6");
    Ok(())
}
