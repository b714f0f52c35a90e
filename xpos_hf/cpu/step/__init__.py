"""A decoding step that PyTorch's compiler has turned into machine code, since half of an eager one goes to calling
small operators. In reading order:

    compiled_forward  Takes the place of the model's `forward`, and decides which calls are compiled steps
    unchanged         Makes sure that the model is still the one that was compiled
    step_inputs       What a step's tokens see, as tensors
    graphs            What is compiled: the model's own decoder layer, and its head
    drafting          Guesses the next tokens from the text so far, so that one step can serve several
    library           The compiled files in the user's cache folder
    compiler          The process that writes them
"""
