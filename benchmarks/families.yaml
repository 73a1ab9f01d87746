# The families for families.py: each is a job, whose model has the layout of a published config at a small size.
# They were listed by a judgement of what people fine-tune most, before any was tried.

shared:
  - &encoder {hidden_size: 128, intermediate_size: 256, num_hidden_layers: 2, num_attention_heads: 4}
  - &text {<<: *encoder, vocab_size: 1024, pad_token_id: 0, bos_token_id: 1, eos_token_id: 2}
  - &decoder {<<: *text, num_key_value_heads: 2, max_position_embeddings: 4096}
  - &both_stacks
    d_model: 128
    encoder_layers: 2
    decoder_layers: 2
    encoder_attention_heads: 4
    decoder_attention_heads: 4
    encoder_ffn_dim: 256
    decoder_ffn_dim: 256
    vocab_size: 1024
    pad_token_id: 0
    bos_token_id: 1
    eos_token_id: 2
    decoder_start_token_id: 1
  - &tower {<<: *encoder, image_size: 56, patch_size: 14}
  - &qwen_tower {depth: 2, hidden_size: 128, intermediate_size: 256, num_heads: 4, out_hidden_size: 128}
  - &qwen_tokens {image_token_id: 1020, video_token_id: 1021, vision_start_token_id: 1022, vision_end_token_id: 1023}
  - &experts {moe_intermediate_size: 128, num_experts_per_tok: 2}

families:
  Llama:
    model: {<<: *decoder, model_type: llama, architectures: [LlamaForCausalLM]}
    quantize: 4bit
    lora_rank: 8
    lora_targets: all-linear
  Qwen2:
    model:
      <<: *decoder
      model_type: qwen2
      architectures: [Qwen2ForCausalLM]
      quantization_config: {quant_method: gptq, bits: 4, group_size: 128, desc_act: false, sym: true}
    lora_rank: 8
    lora_targets: [q_proj, v_proj]
  Qwen3:
    model: {<<: *decoder, model_type: qwen3, architectures: [Qwen3ForCausalLM], head_dim: 32, tie_word_embeddings: true}
    objective: dpo
  Qwen3-MoE:
    model: {<<: [*decoder, *experts], model_type: qwen3_moe, architectures: [Qwen3MoeForCausalLM], num_experts: 8}
  Qwen3.5:
    model:
      <<: *qwen_tokens
      model_type: qwen3_5
      architectures: [Qwen3_5ForConditionalGeneration]
      text_config:
        <<: *decoder
        head_dim: 256
        layer_types: [linear_attention, full_attention]
        linear_key_head_dim: 32
        linear_value_head_dim: 32
        linear_num_key_heads: 2
        linear_num_value_heads: 4
      vision_config: *qwen_tower
  Mistral:
    model: {<<: *decoder, model_type: mistral, architectures: [MistralForCausalLM], sliding_window: 128}
    objective: dpo
    quantize: 4bit
    lora_rank: 8
    lora_targets: all-linear
  Mixtral:
    model: {<<: *decoder, model_type: mixtral, architectures: [MixtralForCausalLM], num_local_experts: 8}
  Gemma 2:
    model: {<<: *decoder, model_type: gemma2, architectures: [Gemma2ForCausalLM], head_dim: 32, sliding_window: 128}
    quantize: 8bit
    lora_rank: 8
    lora_targets: all-linear
  Gemma 3:
    model:
      model_type: gemma3
      architectures: [Gemma3ForConditionalGeneration]
      mm_tokens_per_image: 4
      boi_token_index: 1021
      eoi_token_index: 1022
      image_token_index: 1023
      text_config: {<<: *decoder, head_dim: 32, sliding_window: 128}
      vision_config: {<<: *tower, vision_use_head: false}
    freeze: vision
  Phi-3:
    model:
      <<: *decoder
      model_type: phi3
      architectures: [Phi3ForCausalLM]
      quantization_config: {quant_method: awq, bits: 4, group_size: 128, version: gemm, zero_point: true}
    lora_rank: 8
    lora_targets: [qkv_proj, o_proj]
  DeepSeek-V3:
    model:
      <<: [*decoder, *experts]
      model_type: deepseek_v3
      architectures: [DeepseekV3ForCausalLM]
      num_key_value_heads: 4
      n_routed_experts: 8
      n_group: 2
      topk_group: 1
      first_k_dense_replace: 1
      q_lora_rank: 128
      kv_lora_rank: 64
      quantization_config: {quant_method: fp8, activation_scheme: dynamic, fmt: e4m3, weight_block_size: [128, 128]}
    lora_rank: 8
    lora_targets: [q_b_proj, o_proj]
  GLM-4:
    model: {<<: *decoder, model_type: glm4, architectures: [Glm4ForCausalLM], head_dim: 32}
  gpt-oss:
    model:
      <<: *decoder
      model_type: gpt_oss
      architectures: [GptOssForCausalLM]
      max_position_embeddings: 131072
      num_local_experts: 8
      quantization_config:
        quant_method: mxfp4
        modules_to_not_convert: [model.layers.*.self_attn, model.layers.*.mlp.router, model.embed_tokens, lm_head]
    lora_rank: 8
    lora_targets: [q_proj, v_proj]
  GPT-2:
    model: {model_type: gpt2, architectures: [GPT2LMHeadModel], n_embd: 128, n_layer: 2, n_head: 4, vocab_size: 1024}
  Granite 4 (Mamba hybrid):
    model:
      <<: *decoder
      model_type: granitemoehybrid
      architectures: [GraniteMoeHybridForCausalLM]
      layer_types: [mamba, attention]
      mamba_n_heads: 8
      mamba_d_state: 16
      shared_intermediate_size: 128
      num_local_experts: 4
  T5:
    model:
      model_type: t5
      architectures: [T5ForConditionalGeneration]
      d_model: 128
      d_ff: 256
      d_kv: 32
      num_layers: 2
      num_heads: 4
      vocab_size: 1024
      decoder_start_token_id: 0
  BART:
    model: {<<: *both_stacks, model_type: bart, architectures: [BartForConditionalGeneration]}
  BERT:
    model: {<<: *text, model_type: bert, architectures: [BertForMaskedLM]}
  XLM-RoBERTa:
    model: {<<: *text, model_type: xlm-roberta, architectures: [XLMRobertaModel], pad_token_id: 1}
  DeBERTa-v3:
    model:
      <<: *text
      model_type: deberta-v2
      architectures: [DebertaV2ForSequenceClassification]
      relative_attention: true
      position_buckets: 256
      pos_att_type: p2c|c2p
      share_att_key: true
      position_biased_input: false
  ModernBERT:
    model: {<<: *text, model_type: modernbert, architectures: [ModernBertForTokenClassification], num_labels: 9}
  DistilBERT:
    model:
      model_type: distilbert
      architectures: [DistilBertForQuestionAnswering]
      dim: 128
      hidden_dim: 256
      n_layers: 2
      n_heads: 4
      vocab_size: 1024
  Whisper:
    model: {<<: *both_stacks, model_type: whisper, architectures: [WhisperForConditionalGeneration]}
  wav2vec 2.0:
    model:
      <<: *encoder
      model_type: wav2vec2
      architectures: [Wav2Vec2ForCTC]
      conv_dim: [32, 32, 32, 32, 32, 32, 32]
  Qwen2.5-VL:
    model:
      <<: [*decoder, *qwen_tokens]
      model_type: qwen2_5_vl
      architectures: [Qwen2_5_VLForConditionalGeneration]
      rope_scaling: {type: mrope, mrope_section: [4, 6, 6]}
      vision_config: {<<: *qwen_tower, fullatt_block_indexes: [1]}
    images: 2
    image_size: 224x112
  Qwen3-VL:
    model:
      <<: *qwen_tokens
      model_type: qwen3_vl
      architectures: [Qwen3VLForConditionalGeneration]
      text_config:
        <<: *decoder
        head_dim: 32
        rope_scaling: {rope_type: default, mrope_interleaved: true, mrope_section: [6, 5, 5]}
      vision_config: {<<: *qwen_tower, deepstack_visual_indexes: [0]}
    freeze: vision
  LLaVA:
    model:
      model_type: llava
      architectures: [LlavaForConditionalGeneration]
      image_token_index: 1023
      text_config: {<<: *decoder, model_type: llama}
      vision_config: {<<: *tower, model_type: clip_vision_model}
  InternVL:
    model:
      model_type: internvl
      architectures: [InternVLForConditionalGeneration]
      image_token_id: 1023
      image_seq_length: 4
      text_config: {<<: *decoder, model_type: qwen2}
      vision_config: {<<: *encoder, image_size: [56, 56], patch_size: [14, 14]}
  ViT:
    model: {<<: *tower, model_type: vit, architectures: [ViTForImageClassification], num_labels: 10}
  CLIP:
    model: {model_type: clip, architectures: [CLIPModel], text_config: *text, vision_config: *tower}
    seq_len: 77
