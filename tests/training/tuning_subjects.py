"""A small language model, and ways to tune it."""

import peft
import tokenizers
import torch
import transformers

import torch_tiers as tt

VOCAB = 256
TOKENS = torch.randint(VOCAB, (16, 24), generator=torch.Generator().manual_seed(0))


def save_llama(folder, **overrides):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}
    settings = {"vocab_size": VOCAB, "num_attention_heads": 4, "tie_word_embeddings": True}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes | settings | overrides)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def streamed(folder, format="q4", **options):
    """Loaded for training, with every weight on the disk."""
    options |= {"policy": tt.OffloadToDisk(0), "training": True, "progress": False}
    return tt.from_pretrained(folder, format=format, ram="2GiB", context=32, **options)


def plain(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).train()


def with_lora(model, **options):
    torch.manual_seed(1)
    settings = {"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**settings | options))


def loss_of(model, ids):
    return model(input_ids=ids, labels=ids).loss


def trainable(model):
    """Plain copies of the trainable weights, in order."""
    weights = (weight.detach() for weight in model.parameters() if weight.requires_grad)
    wholes = (w.full_tensor() if hasattr(w, "full_tensor") else w for w in weights)
    return [torch.empty(whole.shape).copy_(whole) for whole in wholes]


def take_steps(model, optimizer, batches):
    for ids in batches:
        loss_of(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()


def train(model, optimizer, batches):
    take_steps(model, optimizer, batches)
    return trainable(model)
